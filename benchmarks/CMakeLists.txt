add_executable(proxy_cost proxy_cost.c)
target_link_libraries(proxy_cost PRIVATE tokenyard_rig)
