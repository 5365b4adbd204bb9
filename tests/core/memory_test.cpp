// The arena, the memory under it, mapped files, and the limits that the host sets.
#include <gmock/gmock.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <limits>

#include "core/arena.h"
#include "core/host_limits.h"
#include "core/host_memory.h"
#include "core/mapped_file.h"
#include "support/allocation_counter.h"

namespace warpfuse {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(MappedFile, ShedsWhatWasReadAndCanReadItAgain) {
  const auto resident_bytes = [] {
    long pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return pages * sysconf(_SC_PAGESIZE);
  };
  constexpr long kBytes = 32 << 20;
  const std::string path = testing::TempDir() + "shed" + std::to_string(getpid());
  std::ofstream(path) << std::string(kBytes, 'x');
  const MappedFile file(path);
  std::filesystem::remove(path);

  ASSERT_EQ(file.text().find_first_not_of('x'), std::string::npos);
  const long before = resident_bytes();
  file.shed();
  EXPECT_LT(resident_bytes(), before - kBytes / 2);
  EXPECT_EQ(file.text().find_first_not_of('x'), std::string::npos);
}

TEST(Arena, HandsOutAlignedPiecesInOrder) {
  const HostMemory memory(4096);
  Arena arena(memory.data(), memory.size());
  EXPECT_EQ(arena.allocate<std::byte>(1), memory.data());
  EXPECT_EQ(arena.allocate<std::byte>(65), memory.data() + 64);
  EXPECT_EQ(arena.allocate<std::byte>(3, 1024), memory.data() + 1024);
  EXPECT_EQ(arena.used(), 1027);
}

TEST(Arena, CountsExactlyWhatALayoutNeeds) {
  const auto lay_out = [](Arena& arena) {
    arena.allocate<char>(7);
    return arena.allocate<double>(100);
  };
  Arena counter;
  EXPECT_EQ(lay_out(counter), nullptr);

  const HostMemory memory(counter.used());
  Arena enough(memory.data(), memory.size());
  Arena short_by_one(memory.data(), memory.size() - 1);
  EXPECT_NE(lay_out(enough), nullptr);
  EXPECT_THAT([&] { lay_out(short_by_one); },
              ThrowsMessage<DeviceError>(HasSubstr("100 elements")));
}

TEST(Arena, RefusesASizeThatOverflowsAndStaysUsable) {
  Arena arena;
  EXPECT_THROW(arena.allocate<double>(std::numeric_limits<size_t>::max() / 8 + 2), DeviceError);
  arena.allocate<float>(size_t{1} << 33);
  EXPECT_EQ(arena.used(), size_t{1} << 35);
}

TEST(HostMemory, IsZeroAndCostsNothingUntilWritten) {
  const HostMemory memory(size_t{1} << 30);
  const auto resident = [&](size_t offset) {
    unsigned char state = 0;
    EXPECT_EQ(mincore(memory.data() + offset, 1, &state), 0);
    return (state & 1) != 0;
  };
  memory.data()[0] = std::byte{1};
  EXPECT_TRUE(resident(0));
  EXPECT_FALSE(resident(memory.size() / 2));
  EXPECT_EQ(memory.data()[memory.size() - 1], std::byte{0});
}

TEST(HostMemory, ShortageNamesTheBytesAndTheCure) {
  EXPECT_THAT([] { const HostMemory memory(size_t{1} << 60); },
              ThrowsMessage<DeviceError>(testing::AllOf(HasSubstr("1152921504606846976 bytes"),
                                                        HasSubstr("max_context"))));
}

TEST(AllocationCounter, SeesEveryFormOfNew) {
  constexpr std::align_val_t kAlignment{256};
  const uint64_t before = test::host_allocations();
  void* volatile blocks[] = {operator new(1), operator new[](1), operator new(1, std::nothrow),
                                                                 operator new(1, kAlignment)};
  EXPECT_EQ(test::host_allocations() - before, 4);
  operator delete(blocks[0]);
  operator delete[](blocks[1]);
  operator delete(blocks[2]);
  operator delete(blocks[3], kAlignment);
}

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
