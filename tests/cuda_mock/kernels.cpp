// Loading kernels, and checking each launch against the card's limits.
#include <elf.h>

#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "card.h"

using namespace mock;

namespace {

constexpr int unit_registers = 64 * 1024;
constexpr int most_static_shared_bytes = 48 * 1024;
constexpr int cooperative_attribute = 2;

/// A module, and the one kernel that it has. Nothing is known of one that came as PTX.
struct Kernel {
  std::string name;
  int generation = 0;
  int registers = 8;
  int bound_threads = 1024;
  int static_bytes = 0;
  int allowed_dynamic_bytes = -1;
  std::vector<std::size_t> parameter_sizes;

  /// Each quarter of a multiprocessor gives whole warps their registers, in eights.
  [[nodiscard]] int resident_warps() const {
    return unit_registers / 4 / (32 * ((registers + 7) / 8 * 8)) * 4;
  }
  [[nodiscard]] int most_threads() const { return std::min(bound_threads, 32 * resident_warps()); }
  [[nodiscard]] int shared_room() const {
    return machine().card.shared_kibibytes * 1024 - machine().card.reserved_bytes() - static_bytes;
  }
};

/// The records of a section that `cuobjdump -elf` prints as EIATTR_*.
void read_attributes(std::span<const unsigned char> section, Kernel& kernel) {
  enum : unsigned char {
    Sized = 4,
    MaxThreads = 5,
    Parameter = 0x17,
    Registers = 0x2f,
    WideParameter = 0x45
  };
  while (!section.empty()) {
    const std::size_t size = section[0] == Sized ? section[2] + 256 * section[3] : 0;
    std::array<std::uint32_t, 3> words{};
    std::memcpy(words.data(), section.data() + 4, std::min(size, sizeof words));
    if (section[1] == MaxThreads) kernel.bound_threads = int(words[0] * words[1] * words[2]);
    if (section[1] == Registers) kernel.registers = std::max(kernel.registers, int(words[1]));
    if (section[1] == Parameter || section[1] == WideParameter) {
      const std::size_t index = words[1] & 0xffff;
      kernel.parameter_sizes.resize(std::max(kernel.parameter_sizes.size(), index + 1));
      kernel.parameter_sizes[index] = section[1] == Parameter ? words[2] >> 18 : words[2] & 0xffff;
    }
    section = section.subspan(4 + size);
  }
}

void read_cubin(const unsigned char* image, Kernel& kernel) {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
  kernel.generation = int(header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff);
  const std::span sections(reinterpret_cast<const Elf64_Shdr*>(image + header.e_shoff),
                           header.e_shnum);
  const auto* names = reinterpret_cast<const char*>(image + sections[header.e_shstrndx].sh_offset);
  for (const Elf64_Shdr& section : sections) {
    const std::string_view name = names + section.sh_name;
    if (name.starts_with(".nv.info"))
      read_attributes({image + section.sh_offset, section.sh_size}, kernel);
    // From sm_90 on, the section has the reserved bytes too.
    if (name.starts_with(".nv.shared.") && !name.starts_with(".nv.shared.reserved"))
      kernel.static_bytes =
          std::max(int(section.sh_size) - (kernel.generation >= 90 ? 1024 : 0), 0);
  }
}

/// Empty if the card would take the launch.
std::string fault_of(const CUlaunchConfig& launch, const Kernel& kernel) {
  const Card& card = machine().card;
  const auto [x, y, z] = launch.grid;
  const std::uint64_t blocks = std::uint64_t{x} * y * z;
  const int threads = int(launch.block[0] * launch.block[1] * launch.block[2]);
  const int dynamic_bytes = int(launch.shared_bytes);
  if (blocks == 0 || x > INT32_MAX || y > UINT16_MAX || z > UINT16_MAX) return "its grid";
  if (threads == 0 || threads > kernel.most_threads() || launch.block[2] > 64)
    return std::to_string(threads) + " threads of " + std::to_string(kernel.registers) +
           " registers";
  if (dynamic_bytes >
      std::max(kernel.allowed_dynamic_bytes, most_static_shared_bytes - kernel.static_bytes))
    return std::to_string(dynamic_bytes) + " bytes of shared memory";
  const int shared_bytes = kernel.static_bytes + dynamic_bytes + card.reserved_bytes();
  const int resident = std::min({card.blocks, card.threads / threads,
                                 kernel.resident_warps() / ((threads + 31) / 32),
                                 card.shared_kibibytes * 1024 / std::max(shared_bytes, 1)});
  for (const CUlaunchAttribute& attribute : std::span(launch.attributes, launch.attribute_count)) {
    if (attribute.id == cooperative_attribute && blocks > std::uint64_t(resident) * card.units)
      return "a cooperative grid of " + std::to_string(blocks);
    if (attribute.id == CUlaunchAttribute::programmatic_stream_serialization &&
        card.generation < 90)
      return "a dependent launch";
  }
  return {};
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(Kernel** module, const unsigned char* image) {
  auto kernel = std::make_unique<Kernel>();
  if (image[0] == ELFMAG0) {
    read_cubin(image, *kernel);
    if (kernel->generation != machine().card.generation)
      return refuse("a cubin for sm_" + std::to_string(kernel->generation));
  }
  *module = kernel.release();
  return success;
}

CUresult cuModuleUnload(Kernel* module) {
  delete module;
  return success;
}

CUresult cuModuleGetFunction(Kernel** function, Kernel* module, const char* name) {
  module->name = name;
  *function = module;
  return success;
}

CUresult cuFuncGetAttribute(int* value, int attribute, const Kernel* kernel) {
  *value = kernel->most_threads();
  return attribute == function_max_threads ? success : refuse("an attribute that it lacks");
}

CUresult cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  if (attribute != function_max_dynamic_shared_bytes || value > kernel->shared_room())
    return refuse(kernel->name + ", for " + std::to_string(value) + " bytes of shared memory");
  kernel->allowed_dynamic_bytes = value;
  return success;
}

CUresult cuFuncGetParamInfo(const Kernel* kernel, std::size_t index, std::size_t* /*offset*/,
                            std::size_t* size) {
  if (kernel->generation == 0) return CUresult::NotFound;
  if (index >= kernel->parameter_sizes.size()) return CUresult::InvalidValue;
  *size = kernel->parameter_sizes[index];
  return success;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, const Kernel* kernel) {
  if (machine().prints_launches) {
    const bool is_dependent =
        launch->attribute_count > 0 &&
        launch->attributes->id == CUlaunchAttribute::programmatic_stream_serialization;
    std::fprintf(stderr, "launch %s%s\n", kernel->name.c_str(), is_dependent ? ", dependent" : "");
  }
  const std::string fault = fault_of(*launch, *kernel);
  return fault.empty() ? success : refuse(kernel->name + ", for " + fault);
}

CUresult cuTensorMapEncodeTiled(void* /*map*/, int /*type*/, std::uint32_t rank,
                                CUdeviceptr address, const std::uint64_t* sizes,
                                const std::uint64_t* stride_bytes, const std::uint32_t* box) {
  bool is_valid = machine().card.generation >= 90 && address % 16 == 0;
  for (std::uint32_t i = 0; i < rank; ++i) {
    is_valid &= sizes[i] > 0 && sizes[i] <= 1ULL << 32 && box[i] > 0 && box[i] <= 256;
    is_valid &= i == 0 || (stride_bytes[i - 1] % 16 == 0 && stride_bytes[i - 1] < 1ULL << 40);
  }
  return is_valid ? success : refuse("a tensor map");
}

}  // extern "C"
