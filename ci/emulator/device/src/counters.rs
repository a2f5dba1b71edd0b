//! What the kernels did, written at exit to the file named by `EVERYARCH_EMULATOR_REPORT`, and as it happens
//! to the one named by `EVERYARCH_EMULATOR_TRACE`.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, Once};

use serde_json::{Map, Value, json};

use crate::error::append_to_file_in;
use crate::{Reads, lock};

const VARIABLE: &str = "EVERYARCH_EMULATOR_REPORT";
const TRACE_VARIABLE: &str = "EVERYARCH_EMULATOR_TRACE";

/// What one or more launches of a kernel did.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// Matrix instructions, one for each warp that executes one.
    pub matrix_instructions: u64,
    /// Bytes that threads asked for. Caches are not modelled.
    pub global_bytes_read: u64,
    /// Bytes that threads stored.
    pub global_bytes_written: u64,
    /// Passes over shared memory beyond those that a conflict-free access needs.
    pub bank_conflicts: u64,
    /// Blocks that executed a matrix instruction.
    pub busy_blocks: u64,
    /// By the address of an allocation. Kept only for a trace.
    pub reads: BTreeMap<u64, Reads>,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.matrix_instructions += other.matrix_instructions;
        self.global_bytes_read += other.global_bytes_read;
        self.global_bytes_written += other.global_bytes_written;
        self.bank_conflicts += other.bank_conflicts;
        self.busy_blocks += other.busy_blocks;
        for (address, reads) in other.reads {
            *self.reads.entry(address).or_default() += reads;
        }
    }
}

/// Launches and their totals, by kernel name.
static KERNELS: Mutex<BTreeMap<String, (u64, Counters)>> = Mutex::new(BTreeMap::new());
static GRAPH_LAUNCHES: AtomicU64 = AtomicU64::new(0);

/// Whether anybody will read the counters. Those that are costly to keep can be skipped if not.
pub fn is_reporting() -> bool {
    static REPORTING: LazyLock<bool> = LazyLock::new(|| std::env::var_os(VARIABLE).is_some());
    *REPORTING || is_tracing()
}

/// The same for those that only a trace has.
pub fn is_tracing() -> bool {
    static TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os(TRACE_VARIABLE).is_some());
    *TRACING
}

/// Notes that the host has asked for work.
pub(crate) fn trace_call(describe: impl FnOnce() -> Value) {
    if is_tracing() {
        append_to_file_in(TRACE_VARIABLE, &format!("{}\n", describe()));
    }
}

fn trace_launch(kernel: &str, counters: &Counters) {
    let describe = |&Reads { size, bursts, fetched, used, wide, lines }| json!({ "size": size, "bursts": bursts, "fetched": fetched, "used": used, "wide": wide, "lines": lines });
    let line = json!({
        "kernel": kernel,
        "busy_blocks": counters.busy_blocks,
        "bank_conflicts": counters.bank_conflicts,
        "bytes_written": counters.global_bytes_written,
        "reads": Vec::from_iter(counters.reads.values().map(describe)),
    });
    append_to_file_in(TRACE_VARIABLE, &format!("{line}\n"));
}

pub(crate) fn count_launch(kernel: &str, counters: Counters) {
    if is_tracing() {
        trace_launch(kernel, &counters);
    }
    if !is_reporting() {
        return;
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the C library runs the handler at exit, or earlier if this library is unloaded.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(write_report) });
    let mut kernels = lock(&KERNELS);
    let (launches, totals) = kernels.entry(kernel.to_owned()).or_default();
    *launches += 1;
    *totals += counters;
}

pub(crate) fn count_graph_launch() {
    GRAPH_LAUNCHES.fetch_add(1, Ordering::Relaxed);
}

extern "C" fn write_report() {
    let mut kernels = Map::new();
    for (name, (launches, totals)) in lock(&KERNELS).iter() {
        let entry = json!({
            "launches": launches,
            "matrix_instructions": totals.matrix_instructions,
            "global_bytes_read": totals.global_bytes_read,
            "global_bytes_written": totals.global_bytes_written,
            "bank_conflicts": totals.bank_conflicts,
        });
        kernels.insert(name.clone(), entry);
    }
    let report = json!({ "graph_launches": GRAPH_LAUNCHES.load(Ordering::Relaxed), "kernels": kernels });
    append_to_file_in(VARIABLE, &format!("{report}\n"));
}
