#include "runtime/profile/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/counters.h"
#include "base/sizes.h"
#include "runtime/memory/holders.h"
#include "runtime/profile/chart.h"
#include "runtime/profile/html.h"

namespace ferrule::detail {
namespace {

using namespace html;

constexpr std::size_t most_columns = 1024;
/// Beyond this, a launch has its line and no shapes.
constexpr std::size_t most_origins = 1 << 16;
constexpr std::size_t most_shapes = 4;
/// Events that are alike are one if no more columns than this lie between them, and so are all
/// those of a kind after so many.
constexpr double columns_between_events = 8;
constexpr std::ptrdiff_t most_events_of_a_kind = 256;
/// Listing the live buffers at every new peak would take quadratic time while memory grows.
constexpr double growth_between_lists = 1.001;

constexpr std::string_view style = R"(
:root{color-scheme:light dark;--page:#f6f7f9;--card:#fff;--ink:#1c2330;--faint:#5f6b7c;
--rule:#e3e7ed;--arrays:#2f6fde;--mapped:#22a58b;--cache:#d5dbe4;--limit:#d33d3d;
--fitted:#8a4fd6;--spilled:#d9860b}
@media(prefers-color-scheme:dark){:root{--page:#12161c;--card:#1b212b;--ink:#e6eaf0;
--faint:#9aa6b6;--rule:#2c3542;--arrays:#5b93f5;--mapped:#35c2a5;--cache:#394454;--limit:#ff6b6b}}
body{margin:0 auto;padding:24px;max-width:1080px;background:var(--page);color:var(--ink);
font:14px/1.45 system-ui,sans-serif}
h1{font-size:22px;margin:0 0 16px}h2{font-size:16px;margin:0 0 8px}
h3{font-size:14px;margin:16px 0 4px}h1 span,small,th,.key{color:var(--faint);font-weight:400}
section,.tiles div{background:var(--card);border:1px solid var(--rule);border-radius:8px}
section{padding:16px 20px;margin:16px 0;overflow-x:auto}
.tiles{display:flex;flex-wrap:wrap;gap:12px}.tiles div{flex:1 1 150px;padding:10px 16px}
.tiles b{display:block;font-size:21px}
svg{width:100%;height:auto}svg text{fill:var(--faint);font-size:12px}
.key i,td i{display:inline-block;width:10px;height:10px;border-radius:2px;margin:0 6px 0 0}
.key span{margin-right:18px}
table{width:100%;border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:4px 14px 4px 0;text-align:left;border-bottom:1px solid var(--rule);
overflow-wrap:anywhere}.s{font-size:12px}.n{text-align:right;white-space:nowrap}
.bar{width:110px;height:8px;border-radius:4px;background:var(--rule)}
.bar div{height:8px;border-radius:4px;background:var(--arrays)}
summary{cursor:pointer;color:var(--faint);padding-top:8px})";

void merge(Report::Column& column, const Report::Column& other) {
  if (in_use(other.highest) >= in_use(column.highest)) column.highest = other.highest;
  column.lowest = std::min(column.lowest, other.lowest);
}

/// Buffers that are alike share a row.
std::string holders_table(const std::vector<BufferInfo>& holders) {
  struct Row {
    std::size_t bytes = 0;
    std::size_t count = 0;
  };
  std::map<std::string, Row> by_cells;
  std::size_t total = 0;
  for (const BufferInfo& buffer : holders) {
    Row& row =
        by_cells[fmt::format("<td>{}</td><td>{}</td><td>{} {}</td>", array_text(buffer),
                             escaped(buffer.op), escaped(buffer.file), escaped(buffer.where))];
    row.bytes += buffer.bytes;
    ++row.count;
    total += buffer.bytes;
  }
  std::vector<std::pair<std::string, Row>> sorted(by_cells.begin(), by_cells.end());
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](const auto& a, const auto& b) { return a.second.bytes > b.second.bytes; });
  std::vector<std::string> rows;
  rows.reserve(sorted.size());
  for (const auto& [cells, row] : sorted) {
    rows.push_back(fmt::format(
        R"(<tr><td class="n">{}</td><td>{}</td><td class="n">{}</td>{}</tr>)",
        format_size(row.bytes),
        bar(static_cast<double>(row.bytes) / static_cast<double>(std::max<std::size_t>(total, 1))),
        row.count, cells));
  }
  return table_of(R"(<th class="n">Size</th><th>Share</th><th class="n">Buffers</th>)"
                  "<th>Array</th><th>Made by</th><th>File, source line</th>",
                  rows);
}

std::string memory_section(const Report::Memory& memory, double column_seconds,
                           std::span<const Report::Events> events) {
  return fmt::format(
      "<section><h2>Memory on {}</h2>{}<h3>Alive at the peak, after {}</h3>{}</section>\n",
      to_string(memory.device), memory_chart(memory, column_seconds, events),
      time_text(memory.peak_seconds), holders_table(memory.holders));
}

std::string event_section(std::span<const Report::Events> events) {
  if (events.empty()) return {};
  std::vector<std::string> rows;
  for (const Report::Events& each : events) {
    rows.push_back(fmt::format(
        R"(<tr><td class="n">{}</td><td class="n">{}</td><td>{}</td><td class="n">{}</td><td>{}{}</td></tr>)",
        time_text(each.first_seconds), event_key(each.kind), to_string(each.memory), each.count,
        each.size_bytes != 0 ? format_size(each.size_bytes) + " of " : "", escaped(each.text)));
  }
  return fmt::format("<section><h2>Events</h2>{}</section>\n",
                     table_of(R"(<th class="n">After</th><th class="n">Event</th><th>Memory</th>)"
                              R"(<th class="n">Times</th><th>What happened</th>)",
                              rows));
}

struct KernelRow {
  profile::Entry entry;
  std::string_view where;
  const std::map<std::string, double>* shapes;
};

/// The most expensive first.
std::vector<KernelRow> kernel_rows(const std::map<std::string, Report::Line>& lines) {
  std::vector<KernelRow> rows;
  for (const auto& [where, line] : lines) {
    for (const profile::Entry& entry : line.kernels.entries())
      rows.push_back({entry, where, &line.shapes.at(entry.kernel)});
  }
  std::ranges::stable_sort(rows, std::greater(),
                           [](const KernelRow& row) { return row.entry.seconds; });
  return rows;
}

std::string shapes_text(const std::map<std::string, double>& shapes) {
  std::vector<std::pair<std::string, double>> sorted(shapes.begin(), shapes.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& each) { return each.second; });
  std::string text;
  for (const auto& [shape, seconds] : sorted) {
    text += fmt::format("<div>{}</div>",
                        shape.empty() && sorted.size() > 1 ? "other shapes" : escaped(shape));
  }
  return text;
}

std::string kernel_section(const std::vector<KernelRow>& kernels, double total_seconds) {
  std::vector<std::string> rows;
  rows.reserve(kernels.size());
  for (const auto& [entry, where, shapes] : kernels) {
    rows.push_back(fmt::format(
        R"(<tr><td class="n">{}</td><td>{}</td><td>{}</td><td>{}</td><td class="n">{}</td>)"
        R"(<td class="n">{}</td><td class="n">{}</td><td class="n">{}</td>)"
        R"(<td class="s">{}</td><td class="s">{}</td></tr>)",
        time_text(entry.seconds), bar(total_seconds > 0 ? entry.seconds / total_seconds : 0),
        escaped(entry.kernel), to_string(entry.device), entry.dispatches,
        rate_text(entry.bytes, entry.seconds), rate_text(entry.flops, entry.seconds),
        percent_text(entry.share_of_ceiling), shapes_text(*shapes), escaped(where)));
  }
  return fmt::format(
      "<section><h2>Kernels</h2><small>The share of the ceiling is the least time that the "
      "device's bandwidth and arithmetic allow, over the time taken. Data that stays in a cache "
      "can pass 100%.</small>{}</section>\n",
      table_of(R"(<th class="n">Time</th><th>Share</th><th>Kernel</th><th>Device</th>)"
               R"(<th class="n">Calls</th><th class="n">GB/s</th><th class="n">GFLOP/s</th>)"
               R"(<th class="n">Of ceiling</th><th>Shapes</th><th>Source line</th>)",
               rows));
}

}  // namespace

std::string_view name_of(Event event) {
  constexpr std::array<std::string_view, 4> names{"refused", "limit changed", "fitted", "spilled"};
  return names[static_cast<int>(event)];
}

Report::Report(std::string title)
    : title_(std::move(title)),
      fetched_before_(bytes_fetched.value()),
      spilled_before_(bytes_spilled.value()) {}

std::uint32_t Report::number_of(Origin origin) {
  if (origins_.size() >= most_origins && !numbers_.contains(origin)) origin.shapes.clear();
  const auto [found, is_new] = numbers_.try_emplace(origin, origins_.size());
  if (is_new) origins_.push_back(std::move(origin));
  return found->second;
}

void Report::add_kernel(DeviceId device, Ceilings ceilings, const Launch& launch,
                        std::uint32_t origin, double seconds) {
  const auto& [where, shapes] = origins_[origin < origins_.size() ? origin : no_origin];
  Line& line = lines_[where];
  line.kernels.add(device, ceilings, launch, seconds);
  std::map<std::string, double>& known = line.shapes[launch.kernel->name()];
  known[known.size() < most_shapes || known.contains(shapes) ? shapes : ""] += seconds;
}

void Report::add_event(DeviceId memory, Event kind, std::string_view text, std::size_t size_bytes) {
  if (is_blank()) origin_ = host_seconds();
  const double seconds = host_seconds() - origin_;
  add_events({memory, kind, std::string(text), seconds, seconds, 1, size_bytes});
}

void Report::add_events(Events next) {
  const auto is_alike = [&](const Events& each) {
    return each.memory == next.memory && each.kind == next.kind;
  };
  const auto last = std::find_if(events_.rbegin(), events_.rend(), is_alike);
  const bool is_new =
      last == events_.rend() || last->text != next.text ||
      next.first_seconds - last->last_seconds > columns_between_events * column_seconds_;
  if (is_new && std::ranges::count_if(events_, is_alike) < most_events_of_a_kind)
    return events_.push_back(std::move(next));
  last->last_seconds = next.last_seconds;
  last->count += next.count;
  last->size_bytes += next.size_bytes;
}

Report::Memory& Report::memory_of(DeviceId device) {
  for (Memory& memory : memories_) {
    if (memory.device == device) return memory;
  }
  memories_.emplace_back().device = device;
  return memories_.back();
}

void Report::advance(double seconds) {
  const double width_before = column_seconds_;
  for (; seconds >= column_seconds_ * most_columns; column_seconds_ *= 2) {
    for (Memory& memory : memories_) {
      std::vector<Column>& columns = memory.columns;
      if (columns.size() % 2 != 0) columns.push_back({memory.latest, in_use(memory.latest)});
      for (std::size_t i = 0; i < columns.size(); i += 2) {
        merge(columns[i], columns[i + 1]);
        columns[i / 2] = columns[i];
      }
      columns.resize(columns.size() / 2);
    }
  }
  if (column_seconds_ != width_before) {
    for (Events& events : std::exchange(events_, {})) add_events(std::move(events));
  }
  const auto count = static_cast<std::size_t>(seconds / column_seconds_) + 1;
  for (Memory& memory : memories_)
    memory.columns.resize(count, {memory.latest, in_use(memory.latest)});
}

void Report::add_reading(DeviceId device, const MemoryReading& reading) {
  if (is_blank()) origin_ = host_seconds();  // A program's imports would fill the chart.
  Memory& memory = memory_of(device);
  if (memory.columns.empty()) memory.latest = reading;
  const double seconds = host_seconds() - origin_;
  advance(seconds);
  merge(memory.columns.back(), {reading, in_use(reading)});
  memory.latest = reading;
  if (in_use(reading) <= in_use(memory.peak)) return;
  memory.peak = reading;
  memory.peak_seconds = seconds;
}

void Report::before_freeing(DeviceId device, const Allocation* live) {
  Memory& memory = memory_of(device);
  const std::size_t bytes = in_use(memory.latest);
  if (static_cast<double>(bytes) <= static_cast<double>(memory.listed_bytes) * growth_between_lists)
    return;
  set_holders(device, list_buffers(live, SIZE_MAX));
}

std::vector<DeviceId> Report::memories_at_peak() const {
  std::vector<DeviceId> devices;
  for (const Memory& memory : memories_) {
    if (in_use(memory.latest) > memory.listed_bytes) devices.push_back(memory.device);
  }
  return devices;
}

void Report::set_holders(DeviceId device, std::vector<BufferInfo> buffers) {
  Memory& memory = memory_of(device);
  memory.listed_bytes = in_use(memory.latest);
  memory.holders = std::move(buffers);
}

std::string Report::page() {
  const double seconds = host_seconds() - origin_;
  advance(seconds);
  std::stable_sort(memories_.begin(), memories_.end(), [](const Memory& a, const Memory& b) {
    return in_use(a.peak) > in_use(b.peak);
  });
  std::string tiles;
  std::string sections;
  for (const Memory& memory : memories_) {
    if (in_use(memory.peak) == 0) continue;
    tiles += tile("Peak on " + to_string(memory.device), format_size(in_use(memory.peak)),
                  "under a limit of " + format_size(memory.peak.limit));
    sections += memory_section(memory, column_seconds_, events_);
  }
  sections += event_section(events_);
  const std::vector<KernelRow> kernels = kernel_rows(lines_);
  double kernel_seconds = 0;
  std::uint64_t dispatches = 0;
  for (const KernelRow& row : kernels) {
    kernel_seconds += row.entry.seconds;
    dispatches += row.entry.dispatches;
  }
  tiles += tile("In kernels", time_text(kernel_seconds),
                fmt::format("of {}, in {} calls", time_text(seconds), dispatches));
  tiles += tile("Fetched", format_size(bytes_fetched.value() - fetched_before_),
                "from files, or to a GPU");
  tiles += tile("Spilled", format_size(bytes_spilled.value() - spilled_before_),
                "written out to make room");
  return fmt::format(
      R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';style-src 'unsafe-inline'">
<title>{0} - ferrule</title><style>{1}</style></head>
<body><h1>{0} <span>ferrule capture</span></h1><div class="tiles">{2}</div>
{3}{4}</body></html>
)",
      escaped(title_), style, tiles, sections, kernel_section(kernels, kernel_seconds));
}

}  // namespace ferrule::detail
