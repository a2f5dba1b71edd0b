//! Counts the allocator's calls on each thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use everyarch_backend_api::{BlockTable, Cache, CacheKind, Limits, Sampled, Step, StepResult};

use super::{cost, limits, request, valid};
use crate::scheduler::{RequestId, Scheduler};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to `System` unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that `System` asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System.alloc` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn decode_steps_allocate_nothing() {
    let caches =
        [CacheKind::Full, CacheKind::Window(40), CacheKind::State].map(|kind| Cache { kind, parts: 2 });
    let limits = Limits { context: 512, ..limits(64, 8, 1024) };
    let (mut scheduler, mut step, mut events) =
        (Scheduler::new(limits, &caches, None, limits.blocks), Step::default(), Vec::new());
    step.tables
        .resize_with(3, || BlockTable { blocks: Vec::with_capacity(limits.blocks), ..BlockTable::default() });
    for id in 0..100 {
        scheduler.add(RequestId(id), valid(&request(5, 400), &limits), &mut events);
    }
    let results = StepResult {
        samples: vec![Sampled { token: Some(1), ..Sampled::default() }; 8],
        answers: (0..8).map(|index| index..index + 1).collect(),
        ..StepResult::default()
    };
    let mut run = |steps| {
        for _ in 0..steps {
            while scheduler.plan(&mut step, &cost, &mut |_, _| true) {}
            scheduler.commit(&results, &mut events);
            assert_eq!(events.drain(..).count(), 8);
        }
        ALLOCATIONS.get()
    };
    assert_eq!(run(3), run(300));
}
