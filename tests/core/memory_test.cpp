// The arena, the memory under it, and mapped files.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <limits>

#include "core/arena.h"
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

}  // namespace
}  // namespace warpfuse
