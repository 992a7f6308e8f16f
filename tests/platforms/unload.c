// Frees the DLL while a runtime's threads may still be ending, as a host does with its plugins. It must stay loaded.
#include <rillet.h>
#include <stdio.h>
#include <windows.h>

#define FUNCTION(name) ((__typeof__(&name))(void (*)(void))GetProcAddress(library, #name))

int main(void) {
    HMODULE library = LoadLibraryA("rillet.dll");
    rillet_runtime *runtime;
    if (!library || FUNCTION(rillet_runtime_create)(NULL, NULL, &runtime)) return 1;
    FUNCTION(rillet_runtime_release)(runtime);
    FreeLibrary(library);
    if (!GetModuleHandleA("rillet.dll") || !GetModuleHandleA("rillet_wan.dll")) return 2;
    printf("still loaded");
    return 0;
}
