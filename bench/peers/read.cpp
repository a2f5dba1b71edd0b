// Reads an array over and over for a moment, and prints the bytes a second. It shares no code with any
// engine.
//
// Arguments: the array's size in bytes, and the threads. Some processors read fastest in one run and others
// at several places at once, so it tries both.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <vector>

// Reading one word brings in the whole line.
struct Line {
    size_t first, rest[7];
};
using Clock = std::chrono::steady_clock;

constexpr std::chrono::duration<double> DURATION(0.15);
constexpr size_t CHUNK_LINES = 1 << 14, AHEAD_LINES = 16;

template <size_t STREAMS>
double bytes_a_second(const Line* part, size_t chunks) {
    const auto start = Clock::now();
    size_t sum = 0;
    size_t done = 0;
    for (; Clock::now() - start < DURATION; done++) {
        const Line* chunk = part + done % chunks * CHUNK_LINES;
        for (size_t line = 0; line < CHUNK_LINES / STREAMS; line++) {
            for (size_t stream = 0; stream < STREAMS; stream++) {
                const Line* at = chunk + stream * (CHUNK_LINES / STREAMS) + line;
                if (STREAMS > 1) __builtin_prefetch(at + AHEAD_LINES, 0, 2);
                sum += at->first;
            }
        }
    }
    [[maybe_unused]] volatile size_t used = sum;
    return done * CHUNK_LINES * sizeof(Line) / std::chrono::duration<double>(Clock::now() - start).count();
}

int main(int count, char** arguments) {
    if (count != 3) return EXIT_FAILURE;
    const size_t threads = std::atoll(arguments[2]), chunk_bytes = CHUNK_LINES * sizeof(Line);
    const size_t chunks = std::atoll(arguments[1]) / threads / chunk_bytes + 1;
    const size_t bytes = threads * chunks * chunk_bytes + AHEAD_LINES * sizeof(Line);
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return std::perror("cannot allocate the array"), EXIT_FAILURE;
    madvise(memory, bytes, MADV_HUGEPAGE);
    std::memset(memory, 1, bytes);

    double best = 0;
    for (auto read : {bytes_a_second<1>, bytes_a_second<8>}) {
        std::vector<std::future<double>> rates;
        for (size_t thread = 0; thread < threads; thread++) {
            const Line* part = static_cast<Line*>(memory) + thread * chunks * CHUNK_LINES;
            rates.push_back(std::async(std::launch::async, read, part, chunks));
        }
        double total = 0;
        for (auto& rate : rates) total += rate.get();
        best = std::max(best, total);
    }
    std::printf("%.0f\n", best);
}
