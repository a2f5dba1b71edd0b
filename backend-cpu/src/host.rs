//! What the operating system says about the processor and its memory.

use std::num::NonZeroUsize;
use std::thread;

use everyarch_backend_api::{Bytes, Memory};
use sysinfo::{CGroupLimits, Cpu, CpuRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::Level;

/// The cores that this process may use, under both its affinity mask and its control group's quota.
pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

fn ask_processor<T>(question: impl FnOnce(&Cpu) -> T) -> Option<T> {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    system.cpus().first().map(question)
}

pub(crate) fn is_amd() -> bool {
    ask_processor(|cpu| cpu.vendor_id() == "AuthenticAMD").unwrap_or(false)
}

/// How a core gets the most from memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    /// In one run. Two cores of Zen 4 read 50 GB/s like this, and 40 in four streams each.
    OneStream,
    /// At two places far apart. A core of Zen 3 reads 28 GB/s like this, and 21 in one run. Only quantised weights
    /// are read so, and the others in one run.
    TwoStreams,
    /// At several places at once. Two cores of Skylake read 18 GB/s like this, and 15 in one run each.
    ManyStreams,
}

/// How many places that is for quantised weights and on AMX. Sapphire Rapids reads 5% faster at eight
/// than at four.
pub(crate) const PAGE_STREAMS: usize = 8;

pub(crate) fn reading() -> Reading {
    match is_amd() {
        true if Level::Avx512.is_available() => Reading::OneStream,
        true => Reading::TwoStreams,
        false => Reading::ManyStreams,
    }
}

pub(crate) fn processor_name() -> String {
    let brand = ask_processor(|cpu| cpu.brand().trim().to_owned()).filter(|brand| !brand.is_empty());
    brand.unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH))
}

/// The host's memory, or the control group's where that is less.
pub(crate) fn memory() -> Memory {
    let mut system = System::new();
    system.refresh_memory();
    let host = Memory { total: Bytes(system.total_memory()), free: Bytes(system.available_memory()) };
    let own_group = sysinfo::get_current_pid().ok().and_then(|pid| {
        let only_this = ProcessesToUpdate::Some(&[pid]);
        system.refresh_processes_specifics(only_this, false, ProcessRefreshKind::nothing().without_tasks());
        system.process(pid)?.cgroup_limits()
    });
    // A container may see its own group as the root of the hierarchy.
    own_group.or_else(|| system.cgroup_limits()).map_or(host, |group| within(host, &group))
}

fn within(host: Memory, group: &CGroupLimits) -> Memory {
    let total = host.total.0.min(group.total_memory);
    // The group's own figure for free memory counts the page cache, which gives way on demand.
    Memory { total: Bytes(total), free: Bytes(host.free.0.min(total.saturating_sub(group.rss))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_control_groups_limit_counts_only_where_it_is_less_than_the_hosts() {
        let under = |total_memory, rss| {
            let group = CGroupLimits { total_memory, rss, ..CGroupLimits::default() };
            let Memory { total, free } = within(Memory { total: Bytes(1000), free: Bytes(600) }, &group);
            (total.0, free.0)
        };
        assert_eq!(under(400, 150), (400, 250));
        assert_eq!(under(400, 450), (400, 0));
        assert_eq!(under(900, 100), (900, 600));
        assert_eq!(under(u64::MAX, 100), (1000, 600));
    }
}
