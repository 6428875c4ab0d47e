"""The native runtime's threads, driven from C++ with a pool that the test controls."""

import subprocess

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


def test_two_calls_at_once_both_get_helpers_and_a_quota_limits_them(tmp_path):
    flags = "-std=c++17", "-pthread", f"-I{ROOT}", '-DKL_JAXLIB_VERSION=""', "-x", "c++", "-"
    subprocess.run(["c++", *flags, "-o", tmp_path / "test"], input=PROGRAM, text=True, check=True)
    assert subprocess.check_output([tmp_path / "test"], text=True) == "4 3"
