# find_package(rillet) gives the target rillet::rillet.
get_filename_component(_rillet_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET rillet::rillet)
  add_library(rillet::rillet SHARED IMPORTED)
  set_target_properties(rillet::rillet PROPERTIES
    IMPORTED_LOCATION "${_rillet_prefix}/lib/librillet.so.1"
    IMPORTED_SONAME librillet.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_rillet_prefix}/include")
endif()
unset(_rillet_prefix)
