/* NVIDIA's driver with some of its abilities taken away, as on a virtual GPU, under WSL 2, or on a machine whose GPU shares the
 * host's memory. Build it as libcuda.so, linked to libcuda.so.1, which then answers every other call.
 * Define IS_INTEGRATED as 1 for the last of those, and else as 0. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

enum { OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801, ATTRIBUTE_INTEGRATED = 18, ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115 };

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    int status = REAL(cuDeviceGetAttribute)(value, attribute, device);
    if (attribute == ATTRIBUTE_INTEGRATED) *value = IS_INTEGRATED;
    if (attribute == ATTRIBUTE_MEMORY_POOLS_SUPPORTED) *value = 0;
    return status;
}

int cuMemPoolCreate(void) { return NOT_SUPPORTED; }

int cuMemHostAlloc(void** data, size_t bytes, unsigned flags) {
    return bytes > 4096 ? OUT_OF_MEMORY : REAL(cuMemHostAlloc)(data, bytes, flags);
}

/* The page cache has taken all of the memory. */
int cuMemGetInfo_v2(size_t* free, size_t* total) {
    int status = REAL(cuMemGetInfo_v2)(free, total);
    if (IS_INTEGRATED) *free = 0;
    return status;
}
