// Devices and streams.
#include <nanobind/stl/string.h>

#include <map>
#include <memory>
#include <random>
#include <vector>

#include "bindings.h"
#include "ferrule/device.h"
#include "ferrule/distributed.h"
#include "ferrule/error.h"
#include "ferrule/random.h"

namespace ferrule::python {
namespace {

/// Stands for a separate stream in each thread.
struct ThreadLocalStream {
  Stream token;
};

/// By the index of their token.
thread_local std::map<int, Stream> thread_streams;

struct StreamContext {
  nb::object target;
  /// Shared only because nanobind wants the class to be copyable.
  std::vector<std::shared_ptr<StreamScope>> scopes;
};

/// As in MLX, naming an absent device is a ValueError.
DeviceId present(DeviceId device) {
  try {
    Device::get(device);
  } catch (const BackendError& error) {
    throw InvalidArgument(error.what());
  }
  return device;
}

DeviceId own_device(DeviceType type) {
  return type == DeviceType::Gpu ? distributed::local_gpu() : cpu;
}

std::string device_text(DeviceId device) {
  return std::string("Device(") + (device.type == DeviceType::Cpu ? "cpu" : "gpu") + ", " +
         std::to_string(device.index) + ")";
}

std::string stream_text(Stream stream) {
  return "Stream(" + device_text(stream.device) + ", " + std::to_string(stream.index) + ")";
}

bool equals_device(DeviceId device, nb::handle other) {
  if (nb::isinstance<DeviceType>(other)) return device == own_device(nb::cast<DeviceType>(other));
  return nb::isinstance<DeviceId>(other) && device == nb::cast<DeviceId>(other);
}

nb::dict device_info(std::optional<DeviceId> id) {
  const Device& device = Device::get(present(id ? *id : default_device()));
  const DeviceInfo& info = device.info();
  nb::dict facts;
  facts["architecture"] = info.architecture;
  facts["device_name"] = info.name;
  facts["memory_size"] = info.memory_size;
  facts["max_recommended_working_set_size"] = info.recommended_working_set;
  facts["max_buffer_length"] = info.max_buffer_length;
  if (info.backend == Backend::Cuda) {
    facts["uuid"] = info.uuid;
    facts["pci_bus_id"] = info.pci_bus_id;
    facts["total_memory"] = info.memory_size;
    facts["free_memory"] = device.free_memory();
    facts["compute_capability_major"] = info.generation.value_or(0) / 10;
    facts["compute_capability_minor"] = info.generation.value_or(0) % 10;
  }
  return facts;
}

void bind_device_classes(nb::module_& m) {
  nb::enum_<DeviceType>(m, "DeviceType",
                        "A kind of device, which stands for the first of that kind, or under a "
                        "launcher for that of the process's local rank.")
      .value("cpu", DeviceType::Cpu)
      .value("gpu", DeviceType::Gpu)
      .export_values();
  nb::class_<DeviceId>(m, "Device", "The name of a device.")
      .def(
          "__init__",
          [](DeviceId* self, DeviceType type, std::optional<std::int16_t> index) {
            new (self) DeviceId(index ? DeviceId{type, *index} : own_device(type));
          },
          "type"_a, "index"_a = nb::none())
      .def_ro("type", &DeviceId::type)
      .def_ro("index", &DeviceId::index)
      .def("__eq__", &equals_device, "other"_a.none())
      // Equal to the hash of the DeviceType that it equals.
      .def("__hash__",
           [](DeviceId self) {
             return nb::hash(nb::cast(self.type)) ^ self.index ^ own_device(self.type).index;
           })
      .def("__repr__", &device_text);
  nb::implicitly_convertible<DeviceType, DeviceId>();
}

void bind_stream_classes(nb::module_& m) {
  nb::class_<Stream>(m, "Stream", "Says where ops run. Any stream works from any thread.")
      .def_prop_ro("device", [](Stream self) { return self.device; })
      .def(
          "__eq__",
          [](Stream self, nb::handle other) {
            return nb::isinstance<Stream>(other) && self == nb::cast<Stream>(other);
          },
          "other"_a.none())
      .def("__hash__", [](Stream self) { return self.index; })
      .def("__repr__", &stream_text);
  nb::class_<ThreadLocalStream>(m, "ThreadLocalStream",
                                "Stands for a separate stream in each thread.")
      .def_prop_ro("device", [](ThreadLocalStream self) { return self.token.device; })
      .def("__repr__",
           [](ThreadLocalStream self) { return "ThreadLocal" + stream_text(self.token); });
  nb::class_<StreamContext>(m, "StreamContext",
                            "Makes a stream and its device the defaults, within `with`.")
      .def(
          "__init__",
          [](StreamContext* self, StreamArgument s) {
            new (self) StreamContext{nb::borrow(s.object), {}};
          },
          "s"_a)
      .def("__enter__",
           [](StreamContext& self) {
             self.scopes.push_back(
                 std::make_shared<StreamScope>(StreamArgument{self.target}.stream()));
           })
      .def("__exit__", [](StreamContext& self, const nb::args& /*exception*/) {
        if (!self.scopes.empty()) self.scopes.pop_back();
      });
}

}  // namespace

Stream StreamArgument::stream() const {
  if (nb::isinstance<Stream>(object)) return nb::cast<Stream>(object);
  if (nb::isinstance<DeviceId>(object)) return default_stream(present(nb::cast<DeviceId>(object)));
  if (nb::isinstance<DeviceType>(object))
    return default_stream(present(own_device(nb::cast<DeviceType>(object))));
  if (!nb::isinstance<ThreadLocalStream>(object)) {
    throw nb::type_error(
        ("A stream or a device is needed, not a " + type_name_of(object) + ".").c_str());
  }
  const Stream token = nb::cast<ThreadLocalStream>(object).token;
  const auto known = thread_streams.find(token.index);
  if (known != thread_streams.end()) return known->second;
  return thread_streams[token.index] = new_stream(token.device);
}

void bind_devices(nb::module_& m) {
  bind_device_classes(m);
  bind_stream_classes(m);

  const auto takes_device = [](const char* name, const char* result) {
    return "def " + std::string(name) +
           "(device: ferrule.core.Device | ferrule.core.DeviceType) -> " + result;
  };
  m.def("default_device", &default_device, "Where ops run unless they are given a stream.");
  m.def(
      "set_default_device", [](DeviceId device) { set_default_device(present(device)); },
      "device"_a, nb::sig(takes_device("set_default_device", "None").c_str()),
      "Sets where ops run, for every thread.");
  m.def(
      "is_available", [](DeviceId device) { return is_available(device); }, "device"_a,
      nb::sig(takes_device("is_available", "bool").c_str()), "Whether ops can run on the device.");
  m.def("device_count", &device_count, "device_type"_a, "How many devices of a kind can be used.");
  m.def("device_info", &device_info, "d"_a = nb::none(),
        nb::sig("def device_info(d: ferrule.core.Device | ferrule.core.DeviceType | None = None) "
                "-> dict[str, typing.Any]"),
        "Facts about a device: its name, architecture and memory. The recommended working set is "
        "at most the limit that the command line or the environment has set.");

  m.def(
      "default_stream", [](DeviceId device) { return default_stream(present(device)); }, "device"_a,
      nb::sig(takes_device("default_stream", "ferrule.core.Stream").c_str()),
      "This thread's default stream on the device.");
  m.def("set_default_stream", &set_default_stream, "stream"_a,
        "Makes it this thread's default stream on its device. The default device stays.");
  m.def(
      "new_stream", [](DeviceId device) { return new_stream(present(device)); }, "device"_a,
      nb::sig(takes_device("new_stream", "ferrule.core.Stream").c_str()),
      "A new stream. All streams of a device share its one queue.");
  def_alias(m, "new_thread_unsafe_stream", "new_stream");
  m.def(
      "new_thread_local_stream",
      [](DeviceId device) { return ThreadLocalStream{new_stream(present(device))}; }, "device"_a,
      nb::sig(takes_device("new_thread_local_stream", "ferrule.core.ThreadLocalStream").c_str()),
      "A token that stands for a separate stream in each thread.");
  m.def(
      "clear_streams",
      [] {
        thread_streams.clear();
        clear_streams();
        random::seed(std::uint64_t{std::random_device()()} << 32 | std::random_device()());
      },
      "Forgets this thread's streams and its random state.");
  m.def(
      "stream",
      [](StreamArgument s) {
        return StreamContext{nb::borrow(s.object), {}};
      },
      "s"_a, "A context in which a stream and its device are the defaults.");
}

}  // namespace ferrule::python
