# The library needs nothing of libfabric until it runs. Some tests need its headers, and take them to
# mean that it is installed.
find_path(TY_FABRIC_HEADERS rdma/fabric.h DOC "Where libfabric's headers are, or OFF")
set(TY_HAS_FABRIC OFF)
if(TY_FABRIC_HEADERS)
  file(STRINGS ${TY_FABRIC_HEADERS}/rdma/fabric.h numbers REGEX "define FI_M(AJ|IN)OR_VERSION")
  string(REGEX MATCHALL "[0-9]+" numbers "${numbers}")
  list(JOIN numbers . fabric_version)
  if(fabric_version VERSION_GREATER_EQUAL 1.17)
    set(TY_HAS_FABRIC ON)
  endif()
endif()
