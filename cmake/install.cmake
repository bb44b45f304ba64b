# What `cmake --install` puts under a prefix, which may be moved afterwards.

if(SKBUILD) # the package's folder is the prefix
  set(CMAKE_INSTALL_LIBDIR shapefuse/lib)
  set(CMAKE_INSTALL_INCLUDEDIR shapefuse/include)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS shapefuse shapefuse_rt shapefuse_static EXPORT shapefuse
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/shapefuse DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shapefuse)
install(EXPORT shapefuse NAMESPACE shapefuse:: FILE shapefuse-targets.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(shapefuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/shapefuse-config.cmake ${PROJECT_BINARY_DIR}/shapefuse-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH include_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
foreach(library shapefuse shapefuse_rt)
  configure_file(cmake/shapefuse.pc.in ${library}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${library}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()
