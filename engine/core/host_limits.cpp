#include "core/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

#include "core/math.h"

namespace warpfuse {
namespace {

// A file's word at `index`, if that is a number: "max" and -1 both mean no limit.
std::optional<int64_t> number_in(const std::string& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = -1;
  for (int word = 0; word <= index; ++word) file >> number;
  return file && number >= 0 ? std::optional(number) : std::nullopt;
}

// The number on the line that starts with `key`.
std::optional<int64_t> field_in(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    int64_t number = 0;
    if (words >> name >> number && name == key) return number;
  }
  return std::nullopt;
}

// The folders of this process's control group and of those above it, whose limits all apply.
std::vector<std::string> control_groups(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  std::string id;
  std::string controllers;  // empty in version 2
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, group)) {
    const bool listed = ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
    if (!listed && !controllers.empty()) continue;
    const std::string mount = root + "/sys/fs/cgroup" + (listed ? "/" + controller : "");
    group += '/';
    for (size_t end = group.find('/'); end != std::string::npos; end = group.find('/', end + 1)) {
      folders.push_back(mount + group.substr(0, end + 1));
    }
  }
  return folders;
}

// One thing's name in each version of control groups.
struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};
constexpr MemoryFiles kMemoryFiles[] = {
    {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"},
    {"memory.max", "memory.current", "active_file", "inactive_file"},
};

}  // namespace

int usable_cores(const std::string& root) {
  cpu_set_t mask;
  int64_t cores = sched_getaffinity(0, sizeof mask, &mask) == 0
                      ? CPU_COUNT(&mask)
                      : static_cast<int>(std::thread::hardware_concurrency());
  const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period && *period > 0) cores = std::min(cores, ceil_div(*quota, *period));
  };
  for (const std::string& group : control_groups(root, "cpu")) {
    limit(number_in(group + "cpu.cfs_quota_us"), number_in(group + "cpu.cfs_period_us"));
    limit(number_in(group + "cpu.max", 0), number_in(group + "cpu.max", 1));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

size_t available_host_bytes(const std::string& root) {
  const std::optional<int64_t> kibibytes = field_in(root + "/proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::string& group : control_groups(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      const std::optional<int64_t> limit = number_in(group + files.limit);
      if (!limit) continue;
      const int64_t held = number_in(group + files.usage).value_or(0) -
                           field_in(group + "memory.stat", files.active_cache).value_or(0) -
                           field_in(group + "memory.stat", files.inactive_cache).value_or(0);
      bytes = std::min(bytes, *limit - std::max<int64_t>(held, 0));
    }
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace warpfuse
