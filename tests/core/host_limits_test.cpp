// The cores and the memory that the host allows.
#include "core/host_limits.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "core/error.h"

namespace warpfuse {
namespace {

// A folder that stands for the root of the file system.
class HostLimits : public testing::Test {
 protected:
  HostLimits() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n"); }
  ~HostLimits() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    const auto path = std::filesystem::path(root_) / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  static cpu_set_t affinity() {
    cpu_set_t mask;
    sched_getaffinity(0, sizeof mask, &mask);
    return mask;
  }

  const std::string root_ = concat(testing::TempDir(), "warpfuse_limits_", getpid());
};

TEST_F(HostLimits, WithoutLimitsAreThoseOfTheMachine) {
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  const cpu_set_t mask = affinity();
  EXPECT_EQ(usable_cores(root_), CPU_COUNT(&mask));
  EXPECT_EQ(available_host_bytes(root_), 8000 * 1024);
}

TEST_F(HostLimits, FollowTheAffinityMask) {
  const cpu_set_t all = affinity();
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  EXPECT_EQ(usable_cores(root_), 1);
  sched_setaffinity(0, sizeof all, &all);
}

TEST_F(HostLimits, FollowAGroupAboveOursInVersion2) {
  write("proc/self/cgroup", "0::/outer/inner\n");
  write("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/outer/cpu.max", "50000 100000\n");
  write("sys/fs/cgroup/outer/memory.max", "5000\n");
  write("sys/fs/cgroup/outer/memory.current", "4000\n");
  write("sys/fs/cgroup/outer/memory.stat", "anon 3000\ninactive_file 700\nactive_file 300\n");
  EXPECT_EQ(usable_cores(root_), 1);
  EXPECT_EQ(available_host_bytes(root_), 2000);
}

TEST_F(HostLimits, FollowAContainerInVersion1) {
  write("proc/self/cgroup", "5:cpuset:/a\n4:cpu,cpuacct:/docker/id\n3:memory:/docker/id\n0::/\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "6000\n");
  EXPECT_EQ(usable_cores(root_), 1);
  EXPECT_EQ(available_host_bytes(root_), 0);
}

}  // namespace
}  // namespace warpfuse
