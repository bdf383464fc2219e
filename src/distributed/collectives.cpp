// The ops among processes: their checks, and their rules for transforms.
#include "distributed/transfers.h"
#include "ferrule/distributed.h"
#include "ferrule/ops.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule::distributed {

using namespace detail;

namespace {

/// Where an op runs, and among whom. Rules keep it, and so act as the op did.
struct Place {
  Place(const OptionalGroup& given, StreamOrDevice where)
      : group(given ? *given : init()), device(where.device()) {}

  [[nodiscard]] bool is_alone() const { return group.membership() == nullptr; }
  [[nodiscard]] Route route() const {
    return {&group.membership()->for_device(device), group.membership()->checks, device};
  }

  Group group;
  DeviceId device;
};

using Collective = Array (*)(const Array&, const OptionalGroup&, StreamOrDevice);

Arrays each(Collective collective, const Arrays& arrays, const Place& place) {
  Arrays results;
  for (const Array& a : arrays) results.push_back(collective(a, place.group, place.device));
  return results;
}

auto forward_by(Collective collective, const Place& place) {
  return [=](const Arrays& /*primals*/, const Arrays& tangents) {
    return each(collective, tangents, place);
  };
}

auto backward_by(Collective collective, const Place& place) {
  return [=](const Arrays& /*primals*/, const Arrays& cotangents, const Arrays& /*outputs*/) {
    return each(collective, cotangents, place);
  };
}

/// One transfer for the whole batch. That lies last, as the first axis may be gathered or
/// scattered.
auto batch_by(Collective collective, const Place& place) {
  return [=](const Arrays& inputs, const BatchAxes& axes) {
    const Array result = collective(moveaxis(inputs[0], *axes[0], -1), place.group, place.device);
    return std::pair(Arrays{result}, BatchAxes{result.ndim() - 1});
  };
}

Array linear(Collective collective, Collective transposed, const Array& x, const Array& result,
             const Place& place) {
  return with_rules({x}, {result},
                    {backward_by(transposed, place), forward_by(collective, place),
                     batch_by(collective, place)})[0];
}

/// The transpose of `all_gather`.
Array own_part(const Array& x, const OptionalGroup& group, StreamOrDevice where) {
  return split(sum_gradients(x, group, where), group->size())[group->rank()];
}

/// The members that have the extreme share its derivative evenly.
Array extreme(std::string_view name, Collective collective, ReduceOp op, const Array& x,
              const Place& place) {
  if (place.is_alone() || x.size() == 0) return x;
  const DeviceScope scope(place.device);
  if (x.dtype() == Dtype::Complex64) {
    const Array all = all_gather(expand_dims(x, 0), place.group);
    return op == ReduceOp::Max ? max(all, 0) : min(all, 0);
  }
  const auto share = [=](const Array& own, const Array& result, const Array& t) {
    const Array has_it = equal(own, result);
    const Array count = all_sum(astype(has_it, Dtype::Int32), place.group, place.device);
    return where(has_it, t / astype(maximum(count, 1), t.dtype()), 0);
  };
  const auto backward = [=](const Arrays& primals, const Arrays& cotangents,
                            const Arrays& outputs) {
    const Array cotangent = sum_gradients(cotangents[0], place.group, place.device);
    return Arrays{share(primals[0], outputs[0], cotangent)};
  };
  const auto forward = [=](const Arrays& primals, const Arrays& tangents) {
    const Array result = collective(primals[0], place.group, place.device);
    return each(all_sum, {share(primals[0], result, tangents[0])}, place);
  };
  return with_rules({x}, {make_reduction(name, Pattern::AllReduce, op, x, place.route())},
                    {backward, forward, batch_by(collective, place)})[0];
}

void check_peer(std::string_view name, int peer, const Group& group) {
  if (group.size() == 1) refuse(name, "a group of one member has no other to exchange with.");
  if (peer < 0 || peer >= group.size())
    refuse(name, "there is no rank {} in a group of {}.", peer, group.size());
  if (peer == group.rank()) refuse(name, "rank {} is this process itself.", peer);
}

enum class Direction : std::uint8_t { Out, In };

/// A send of `x`, or a receive of its like. Messages are told apart only by their order, so that of
/// a derivative must wait for that of the value. The rules therefore get the value as an argument.
Array message(Direction direction, const Array& x, int peer, const Arrays& after,
              const Place& place) {
  if (x.size() == 0) return x;
  const bool is_out = direction == Direction::Out;
  Arrays earlier = after;
  if (!is_out && is_traced(*x.node()))
    earlier.push_back(x);  // So that vmap receives each of a batch.
  const Array result = is_out ? make_send(x, peer, earlier, place.route())
                              : make_receive({x.shape(), x.dtype()}, peer, earlier, place.route());
  const auto backward = [=](const Arrays& primals, const Arrays& cotangents,
                            const Arrays& /*outputs*/) {
    const Array& cotangent = cotangents[0];
    const Array nothing = zeros_like(cotangent);
    if (is_out)
      return Arrays{cotangent + message(Direction::In, cotangent, peer, {primals[1]}, place),
                    nothing};
    const Array sent = message(Direction::Out, cotangent, peer, {primals[1]}, place);
    return Arrays{depends({nothing}, {sent})[0], nothing};
  };
  const auto forward = [=](const Arrays& primals, const Arrays& tangents) {
    return Arrays{message(direction, tangents[0], peer, {primals[1]}, place)};
  };
  return with_rules({x, stop_gradient(result)}, {result}, {backward, forward})[0];
}

}  // namespace

Array all_sum(const Array& x, const OptionalGroup& group, StreamOrDevice where) {
  const Place place(group, where);
  if (place.is_alone() || x.size() == 0) return x;
  return linear(all_sum, sum_gradients, x,
                make_reduction("all_sum", Pattern::AllReduce, ReduceOp::Sum, x, place.route()),
                place);
}

Array sum_gradients(const Array& x, const OptionalGroup& group, StreamOrDevice where) {
  const Place place(group, where);
  return place.is_alone() ? x : linear(sum_gradients, all_sum, x, x, place);
}

Array all_max(const Array& x, const OptionalGroup& group, StreamOrDevice where) {
  return extreme("all_max", all_max, ReduceOp::Max, x, {group, where});
}

Array all_min(const Array& x, const OptionalGroup& group, StreamOrDevice where) {
  return extreme("all_min", all_min, ReduceOp::Min, x, {group, where});
}

Array all_gather(const Array& x, const OptionalGroup& group, StreamOrDevice where) {
  const Place place(group, where);
  if (place.is_alone()) return x;
  const Array rows = atleast_1d(x);
  if (x.size() == 0) return concatenate(Arrays(place.group.size(), rows), 0, where);
  return linear(all_gather, own_part, rows, make_all_gather("all_gather", rows, place.route()),
                place);
}

Array sum_scatter(const Array& x, const OptionalGroup& group, StreamOrDevice where) {
  constexpr std::string_view name = "sum_scatter";
  const Place place(group, where);
  const int size = place.group.size();
  if (place.is_alone() || (size == 1 && x.ndim() == 0)) return x;
  if (x.ndim() == 0 || x.shape(0) % size != 0) {
    refuse(name, "the first axis of the shape {} does not divide among {} members.", x.shape(),
           size);
  }
  if (x.size() == 0) return split(x, size)[0];
  return linear(sum_scatter, all_gather, x,
                make_reduction(name, Pattern::ReduceScatter, ReduceOp::Sum, x, place.route()),
                place);
}

Arrays all_sum_in_buckets(const Arrays& arrays, std::size_t bucket_bytes,
                          const OptionalGroup& group, StreamOrDevice where) {
  const Place place(group, where);
  if (place.is_alone()) return arrays;
  const auto again = [=](const Arrays& others) {
    return all_sum_in_buckets(others, bucket_bytes, place.group, place.device);
  };
  return with_rules(
      arrays, make_bucketed_sums(arrays, bucket_bytes, place.route()),
      {backward_by(sum_gradients, place),
       [=](const Arrays& /*primals*/, const Arrays& tangents) { return again(tangents); },
       [=](const Arrays& inputs, const BatchAxes& axes) {
         return std::pair(again(inputs), axes);
       }});
}

Array send(const Array& x, int destination, const OptionalGroup& group, StreamOrDevice where) {
  const Place place(group, where);
  check_peer("send", destination, place.group);
  return message(Direction::Out, x, destination, {}, place);
}

Array recv(const Shape& shape, Dtype dtype, int source, const OptionalGroup& group,
           StreamOrDevice where) {
  check_shape("recv", shape);
  return recv_like(zeros(shape, dtype, where), source, group, where);
}

Array recv_like(const Array& x, int source, const OptionalGroup& group, StreamOrDevice where) {
  const Place place(group, where);
  check_peer("recv", source, place.group);
  return message(Direction::In, x, source, {}, place);
}

}  // namespace ferrule::distributed
