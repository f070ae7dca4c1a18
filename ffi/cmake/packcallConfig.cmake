# find_package(packcall CONFIG) gives the target packcall::packcall, for C and for C++17.
# `packcall config --cmakedir` prints the value for packcall_DIR.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

if(NOT TARGET packcall::packcall)
  get_filename_component(_packcall_root "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
  add_library(packcall::packcall SHARED IMPORTED)
  set_target_properties(packcall::packcall PROPERTIES
    IMPORTED_LOCATION "${_packcall_root}/lib/libpackcall.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_packcall_root}/include"
    INTERFACE_LINK_LIBRARIES Threads::Threads)
  get_property(_packcall_languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  if("CXX" IN_LIST _packcall_languages)
    set_property(TARGET packcall::packcall PROPERTY INTERFACE_COMPILE_FEATURES cxx_std_17)
  endif()
  unset(_packcall_languages)
  unset(_packcall_root)
endif()
