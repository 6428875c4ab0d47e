"""The native runtime's threads, driven from C++ with a pool that the test controls."""

import os
import subprocess
import sys

import pytest

from tests.kernellib.processes import ROOT

# Each of two calls has two tasks, which end only once they run at the same time. The pool starts
# no thread until both calls are under way.
PROGRAM = r"""
#include "kernellib/backends/native/runtime.cc"
#include <cstdio>
using namespace std::chrono;

template <class Holds> bool Await(Holds holds) {
  const auto deadline = steady_clock::now() + seconds(20);
  while (!holds() && steady_clock::now() < deadline) std::this_thread::sleep_for(milliseconds(1));
  return holds();
}

int main() {
  std::atomic<int> entered[2] = {}, helped{0};
  const auto schedule = [&](std::function<void()> help) {
    std::thread([&, help] { Await([&] { return entered[0] && entered[1]; }), help(); }).detach();
  };
  const auto call = [&](int which) {
    kernellib::Threads(4, schedule).Run(2, [&](int64_t) {
      ++entered[which];
      helped += Await([&] { return entered[which] == 2; });
    });
  };
  std::thread other(call, 0);
  call(1), other.join();
  kernellib::kernellib_limit_threads(3);
  std::printf("%d %d", helped.load(), int(kernellib::Threads(64, schedule).count()));
}
"""


# The helper starts on the caller's core, and cannot leave it before it has helped once.
SHARING_A_CORE = r"""
#include "kernellib/backends/native/runtime.cc"
#include <cstdio>

int main() {
  cpu_set_t all, one, after;
  sched_getaffinity(0, sizeof all, &all);
  const int core = sched_getcpu();
  CPU_ZERO(&one);
  CPU_SET(core, &one);
  sched_setaffinity(0, sizeof one, &one);
  std::atomic<int> entered{0};
  std::thread helper;
  const auto schedule = [&](std::function<void()> help) {
    if (!helper.joinable()) helper = std::thread([help] { help(), pause(); });
  };
  const kernellib::Threads threads(2, schedule);
  threads.Run(2, [&](int64_t) {
    for (++entered; entered < 2;) std::this_thread::yield();
  });
  pthread_setaffinity_np(helper.native_handle(), sizeof all, &all);
  moves = 0;
  threads.Run(2, [](int64_t) {});
  pthread_getaffinity_np(helper.native_handle(), sizeof after, &after);
  std::printf("%d %d", moves, CPU_EQUAL(&all, &after));
  std::fflush(stdout), _exit(0);
}
"""
COUNTING_MOVES = r"""
#include <pthread.h>
#include <sched.h>
int moves;
#define pthread_setaffinity_np(thread, size, cores) \
  (moves += !CPU_ISSET(sched_getcpu(), cores), pthread_setaffinity_np(thread, size, cores))
"""


def output_of(program, folder):
    flags = "-std=c++17", "-pthread", f"-I{ROOT}", '-DKL_JAXLIB_VERSION=""', "-x", "c++", "-"
    subprocess.run(["c++", *flags, "-o", folder / "test"], input=program, text=True, check=True)
    return subprocess.check_output([folder / "test"], text=True, timeout=60)


def test_two_calls_at_once_both_get_helpers_and_a_quota_limits_them(tmp_path):
    assert output_of(PROGRAM, tmp_path) == "4 3"


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs two Linux cores"
)
def test_a_helper_is_moved_off_its_callers_core_and_keeps_its_affinity(tmp_path):
    assert output_of(COUNTING_MOVES + SHARING_A_CORE, tmp_path) == "1 1"
