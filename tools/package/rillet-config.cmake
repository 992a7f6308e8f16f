# find_package(rillet) gives the target rillet::rillet.
get_filename_component(_rillet_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET rillet::rillet)
  add_library(rillet::rillet SHARED IMPORTED)
  set_target_properties(rillet::rillet PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${_rillet_prefix}/include")
  if(WIN32)
    set(_rillet_imports "${_rillet_prefix}/lib/rillet.lib")
    if(NOT EXISTS "${_rillet_imports}")
      set(_rillet_imports "${_rillet_prefix}/lib/librillet.dll.a")
    endif()
    set_target_properties(rillet::rillet PROPERTIES
      IMPORTED_LOCATION "${_rillet_prefix}/bin/rillet.dll"
      IMPORTED_IMPLIB "${_rillet_imports}")
    unset(_rillet_imports)
  else()
    set_target_properties(rillet::rillet PROPERTIES
      IMPORTED_LOCATION "${_rillet_prefix}/lib/librillet.so.1"
      IMPORTED_SONAME librillet.so.1)
  endif()
endif()
unset(_rillet_prefix)
