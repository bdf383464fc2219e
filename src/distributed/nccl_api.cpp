#include "distributed/nccl_api.h"

#include "runtime/process/shared_library.h"

namespace ferrule::detail {

NcclApi::NcclApi() {
  const SharedLibrary library({"libnccl.so.2"});
  path = library.path("ncclGetVersion");
  int (*get_version)(int*) = nullptr;
  library.bind(get_version, "ncclGetVersion");
  get_version(&version);
  library.bind(error_string, "ncclGetErrorString");
  library.bind(last_error, "ncclGetLastError");
  library.bind(new_id, "ncclGetUniqueId");
  library.bind(join, "ncclCommInitRank");
  library.bind(split, "ncclCommSplit");
  library.bind(destroy, "ncclCommDestroy");
  library.bind(rank, "ncclCommUserRank");
  library.bind(size, "ncclCommCount");
  library.bind(async_error, "ncclCommGetAsyncError");
  library.bind(all_reduce, "ncclAllReduce");
  library.bind(reduce_scatter, "ncclReduceScatter");
  library.bind(all_gather, "ncclAllGather");
  library.bind(send, "ncclSend");
  library.bind(receive, "ncclRecv");
}

}  // namespace ferrule::detail
