//! Measures the two rates that bound every kernel here, on all threads at once.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::{Duration, Instant};

use everyarch_backend_api::{Peaks, Result};

use crate::format::Left;
use crate::host;
use crate::memory::{Disjoint, Region};
use crate::simd::{LANES, Lanes, Simd};
use crate::threads::{ThreadPool, Threads};

/// Each rate comes from the rounds that fit in this time, which a server can spare as it starts.
const DURATION: Duration = Duration::from_millis(8);
const TASK_BYTES: usize = 1 << 20;
const TASKS_PER_THREAD: usize = 16;
const TASK_VECTORS: usize = TASK_BYTES / size_of::<Lanes>();

/// The arithmetic rate is that of `burst`, which multiplies for some microseconds and returns its operations.
pub(crate) fn measure<S: Simd>(s: S, threads: Threads, burst: &(dyn Fn() -> usize + Sync)) -> Result<Peaks> {
    let mut pool = ThreadPool::new(threads, 0)?;
    Ok(Peaks { bandwidth: bandwidth(s, &mut pool)?, arithmetic: Some(arithmetic(&mut pool, burst)?) })
}

/// A burst of the products that `L` takes part in.
pub(crate) fn dense_burst<S: Simd, L: Left>(s: S) -> usize {
    #[cfg(target_arch = "x86_64")]
    if const { L::AMX } {
        return s.amx().burst();
    }
    vector_burst(
        s,
        L::STEP,
        #[inline(always)]
        |half, sum| L::mul_add(s, half, half, sum),
    )
}

/// A burst of `mul_add`, which takes some factors and a sum, and adds so many `terms` to each lane.
pub(crate) fn vector_burst<S: Simd>(
    s: S,
    terms: usize,
    mul_add: impl Fn(S::Vector, S::Vector) -> S::Vector,
) -> usize {
    const ROUNDS: usize = 1 << 13;
    // As many independent sums as a tile has rows, which hides the instruction's latency.
    s.enter(
        #[inline(always)]
        || {
            let (start, half) = (black_box([[1.0; LANES]; LANES]), s.splat(black_box(0.5)));
            let mut sums = [half; LANES];
            for row in 0..S::TILE_ROWS {
                sums[row] = s.load(&start[row]);
            }
            for _ in 0..ROUNDS {
                for sum in &mut sums[..S::TILE_ROWS] {
                    *sum = mul_add(half, *sum);
                }
            }
            for &sum in &sums[..S::TILE_ROWS] {
                black_box(s.lanes(sum));
            }
        },
    );
    ROUNDS * S::TILE_ROWS * 2 * terms * LANES
}

/// Calls `round` at least once, and until the time is up.
fn repeat(mut round: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    round()?;
    while start.elapsed() < DURATION {
        round()?;
    }
    Ok(())
}

/// Drops `memory` from every cache, so that a small region can stand for one that no cache holds.
fn evict(memory: &[Lanes]) {
    // On Intel's processors `clflush` waits for each line in turn, which would hold up a start by 0.2 s.
    #[cfg(target_arch = "x86_64")]
    static HAS_CLFLUSHOPT: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        // A processor with AVX2 has leaf 7.
        is_x86_feature_detected!("avx2") && std::arch::x86_64::__cpuid_count(7, 0).ebx & 1 << 23 != 0
    });
    for line in memory {
        // SAFETY: the address is mapped, the processor has the instruction, and it changes no value.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            if *HAS_CLFLUSHOPT {
                std::arch::asm!("clflushopt [{}]", in(reg) line.as_ptr(), options(nostack, preserves_flags));
            } else {
                std::arch::x86_64::_mm_clflush(line.as_ptr().cast());
            }
        }
        // SAFETY: the address is mapped, user code may clean a line, and that changes no value.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("dc civac, {}", in(reg) line.as_ptr(), options(nostack, preserves_flags));
        }
        black_box(line);
    }
    fence(Ordering::SeqCst);
}

fn bandwidth<S: Simd>(s: S, pool: &mut ThreadPool) -> Result<f64> {
    let tasks =
        (pool.threads() * TASKS_PER_THREAD).min(host::memory().free.0 as usize / 4 / TASK_BYTES).max(1);
    let mut memory = Region::<Lanes>::new(tasks * TASK_VECTORS)?.with_huge_pages();
    let unwritten = Disjoint::new(&mut memory);
    pool.run(tasks, |task, _| {
        // SAFETY: each task fills a part of its own.
        unsafe { unwritten.part(task * TASK_VECTORS, TASK_VECTORS) }.fill([1.0; LANES])
    })?;
    Ok(read::<S, 1>(s, pool, &memory)?.max(read::<S, 8>(s, pool, &memory)?))
}

/// The best rate at which threads read `memory`, each at `STREAMS` places at once. Whole rounds are timed,
/// because a thread reads faster while another is held up.
fn read<S: Simd, const STREAMS: usize>(s: S, pool: &mut ThreadPool, memory: &[Lanes]) -> Result<f64> {
    const AHEAD_BYTES: usize = 1024;
    let (tasks, part) =
        (memory.len() / TASK_VECTORS, |task: usize| &memory[task * TASK_VECTORS..][..TASK_VECTORS]);
    let sum = |task, _: &mut [Lanes]| {
        let part = part(task).as_chunks::<2>().0;
        s.enter(
            #[inline(always)]
            || {
                let mut sums = [s.splat(0.0); 2];
                for i in 0..part.len() / STREAMS {
                    for stream in 0..STREAMS {
                        for (sum, lanes) in sums.iter_mut().zip(&part[stream * (part.len() / STREAMS) + i]) {
                            s.prefetch(lanes.as_ptr().cast::<u8>().wrapping_add(AHEAD_BYTES));
                            *sum = s.add(*sum, s.load(lanes));
                        }
                    }
                }
                black_box(s.sum(s.add(sums[0], sums[1])));
            },
        );
    };
    let mut shortest = Duration::MAX;
    repeat(|| {
        pool.run(tasks, |task, _| evict(part(task)))?;
        let begun = Instant::now();
        pool.run(tasks, sum).map(|()| shortest = shortest.min(begun.elapsed()))
    })?;
    Ok(size_of_val(memory) as f64 / shortest.as_secs_f64())
}

/// The rate if every thread takes the median task's time. Tasks are so short that few are interrupted, even on a
/// busy machine.
fn arithmetic(pool: &mut ThreadPool, burst: &(dyn Fn() -> usize + Sync)) -> Result<f64> {
    let (tasks, operations) = (TASKS_PER_THREAD * pool.threads(), burst());
    let (round, mut nanoseconds): (Vec<_>, _) = ((0..tasks).map(|_| AtomicU64::new(0)).collect(), Vec::new());
    repeat(|| {
        pool.run(tasks, |task, _| {
            let begun = Instant::now();
            burst();
            round[task].store(begun.elapsed().as_nanos() as u64, Ordering::Relaxed);
        })?;
        nanoseconds.extend(round.iter().map(|time| time.load(Ordering::Relaxed)));
        Ok(())
    })?;
    nanoseconds.sort_unstable();
    let median = nanoseconds[nanoseconds.len() / 2].max(1) as f64;
    Ok(1e9 * (pool.threads().min(host::cores()) * operations) as f64 / median)
}
