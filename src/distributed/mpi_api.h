// The part of MPI that ferrule uses, declared here so that the build needs no MPI.
//
// Note [Two ABIs]
// Open MPI's handles are pointers, and those of MPICH and its kin are ints. On the little-endian
// 64-bit processors that ferrule runs on, either travels in one register or stack slot, so a word
// serves for both. A handle that MPI writes must start as zero, since MPICH sets only half of it.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "ferrule/dtype.h"

namespace ferrule::detail {

/// Get it from `Loaded<MpiApi>`. Each function returns 0 on success.
struct MpiApi {
  using Handle = std::uintptr_t;
  using Combine = void(void* in, void* in_out, int* count, void* type);
  using Forget = int(Handle communicator, int key, void* value, void* extra);
  /// Larger than either's MPI_Status.
  using Status = std::array<std::uint64_t, 8>;

  static constexpr int thread_serialized = 2;

  /// Opens the library that suits the launcher, or FERRULE_MPI_LIBRARY. It starts nothing.
  MpiApi();

  /// Unsigned integers stand for the 16-bit floats.
  [[nodiscard]] Handle type_of(Dtype dtype) const { return types[static_cast<std::size_t>(dtype)]; }

  std::string version;
  std::string path;

  Handle world = 0;
  Handle self = 0;
  Handle sum = 0;
  Handle errors_return = 0;
  std::array<Handle, dtype_table.size()> types = {};
  void* in_place = nullptr;
  int any_source = 0;

  int (*init_thread)(int*, char***, int wanted, int* provided);
  int (*query_thread)(int*);
  int (*initialized)(int*);
  int (*finalized)(int*);
  int (*finalize)();
  int (*abort)(Handle, int status);
  int (*error_string)(int, char*, int*);
  int (*create_key)(void* copy, Forget*, int* key, void* extra);
  int (*set_attribute)(Handle, int key, void*);
  int (*set_error_handler)(Handle, Handle);
  int (*create_op)(Combine*, int commutes, Handle*);

  int (*duplicate)(Handle, Handle*);
  int (*split)(Handle, int color, int key, Handle*);
  int (*rank)(Handle, int*);
  int (*size)(Handle, int*);

  int (*all_reduce)(const void*, void*, int, Handle type, Handle op, Handle);
  int (*reduce)(const void*, void*, int, Handle type, Handle op, int root, Handle);
  int (*reduce_scatter)(const void*, void*, int, Handle type, Handle op, Handle);
  int (*all_gather)(const void*, int, Handle type, void*, int, Handle, Handle);
  int (*broadcast)(void*, int, Handle type, int root, Handle);
  int (*send)(const void*, int, Handle type, int peer, int tag, Handle);
  int (*receive)(void*, int, Handle type, int peer, int tag, Handle, Status*);

  // These give a request.
  int (*begin_barrier)(Handle, Handle*);
  int (*begin_all_reduce)(const void*, void*, int, Handle type, Handle op, Handle, Handle*);
  int (*begin_reduce_scatter)(const void*, void*, int, Handle type, Handle op, Handle, Handle*);
  int (*begin_all_gather)(const void*, int, Handle type, void*, int, Handle, Handle, Handle*);
  int (*begin_send)(const void*, int, Handle type, int peer, int tag, Handle, Handle*);
  int (*begin_synchronous_send)(const void*, int, Handle type, int peer, int tag, Handle, Handle*);
  int (*begin_receive)(void*, int, Handle type, int peer, int tag, Handle, Handle*);
  int (*test)(Handle* request, int* is_done, Status*);
  int (*probe)(int peer, int tag, Handle, int* has_come, Status*);
};

}  // namespace ferrule::detail
