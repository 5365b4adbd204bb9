#include <gmock/gmock.h>

#include <atomic>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

#include "core/host_limits.h"
#include "core/thread_pool.h"
#include "support/allocation_counter.h"

namespace warpfuse {
namespace {

TEST(ThreadPool, HasTheThreadsAskedForOrTheUsableCores) {
  EXPECT_EQ(ThreadPool(3).threads(), 3);
  EXPECT_EQ(ThreadPool().threads(), usable_cores());
}

TEST(ThreadPool, RunsEachTaskOfManyLoopsOnce) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> calls(loop % 37);
      pool.parallel_for(loop % 37, [&](int index) { ++calls.at(index); });
      ASSERT_THAT(calls, testing::Each(1)) << threads << " threads, loop " << loop;
    }
  }
}

TEST(ThreadPool, WakesEveryThreadAfterASleep) {
  ThreadPool pool(4);
  for (int loop = 0; loop < 5; ++loop) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    std::latch together(4);
    std::atomic<int> finished = 0;
    pool.parallel_for(4, [&](int index) {
      together.arrive_and_wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(index));  // so the caller sleeps too
      ++finished;
    });
    EXPECT_EQ(finished, 4);
  }
}

TEST(ThreadPool, PassesAnExceptionOnAndStaysUsable) {
  ThreadPool pool(3);
  const auto throwing = [](int index) {
    if (index % 10 == 3) throw std::domain_error("no");
  };
  EXPECT_THROW(pool.parallel_for(100, throwing), std::domain_error);
  std::atomic<int> sum = 0;
  pool.parallel_for(100, [&](int index) { sum += index; });
  EXPECT_EQ(sum, 4950);
}

TEST(ThreadPool, LoopAllocatesNothing) {
  ThreadPool pool(3);
  std::latch started(3);  // a sanitizer allocates as a thread starts
  pool.parallel_for(3, [&](int /*index*/) { started.arrive_and_wait(); });

  std::atomic<int> calls = 0;
  const uint64_t before = test::host_allocations();
  for (int loop = 0; loop < 100; ++loop) pool.parallel_for(10, [&](int /*index*/) { ++calls; });
  EXPECT_EQ(test::host_allocations(), before);
  EXPECT_EQ(calls, 1000);
}

}  // namespace
}  // namespace warpfuse
