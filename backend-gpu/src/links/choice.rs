//! Picks the fastest routes that pass their trials: our kernels on the cards or on the host, and the vendor's
//! library. One thread picks for all ranks, so they cannot disagree.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, Weak};

use everyarch_backend_api::{Bytes, Error, Result, Settings};
use parking_lot::Mutex;

use super::copies::HostCopies;
use super::crossover::{crossover, is_clearly_faster, timed_sizes};
use super::mailbox::{Geometry, Mailboxes, resident_blocks};
use super::message::{CHUNK, Traffic};
use super::nccl::{Api, CollectiveLibrary, Nccl};
use super::overlap::PART_ROWS;
use super::trial::{Demands, prove};
use super::waiting::{DEFAULT_TIMEOUT, TIMEOUT_VARIABLE, Watchdog};
use super::wire::{Wire, wire_chunks};
use super::{Links, Network, Proven, Route};
use crate::Driver;
use crate::device::{Modules, Stream};
use crate::environment::{seconds, setting};

/// What is left for NCCL's own buffers and kernels on each card.
const LIBRARY_RESERVE: Bytes = Bytes(768 << 20);
/// The most bytes in a sum of the library's trial. Checking one takes four times as many on the host.
const LONGEST_TRIAL: usize = 16 << 20;
/// Tells NCCL and RCCL not to use peer memory.
const NO_PEERS_VARIABLE: &str = "NCCL_P2P_DISABLE";
/// The fewest rows in a part of a step that is cut, or `off`.
const PART_ROWS_VARIABLE: &str = "EVERYARCH_OVERLAP_ROWS";

const PEER_MEMORY: &str = "peer memory";
const HOST_MEMORY: &str = "pinned host memory";
const HOST_COPIES: &str = "copies through the host";

/// One rank's card.
#[derive(Clone)]
pub(crate) struct Member {
    /// The driver's number for it.
    pub(crate) index: usize,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) modules: Arc<Modules>,
    pub(crate) multiprocessors: usize,
}

impl Member {
    /// How many ranks its card has.
    pub(crate) fn sharers(&self, members: &[Self]) -> usize {
        members.iter().filter(|other| other.index == self.index).count()
    }
}

/// Connects one set of ranks, for any number of programs.
pub(crate) struct Switchboard {
    pub(crate) members: Vec<Member>,
    library: CollectiveLibrary,
    api: OnceLock<Option<Api>>,
    /// The routes that have failed a trial, and so are not tried or reported again.
    failed: Mutex<BTreeSet<String>>,
}

/// The largest message that goes in one shot, and that our kernels carry unless times say otherwise. In published
/// measurements on PCIe a push was three times as fast as NCCL at 16 KB and slower at 384 KB, and its cost grows
/// with the number of copies.
fn small_bytes(ranks: usize) -> usize {
    ((512 << 10) / (ranks - 1)).min(256 << 10)
}

/// Whether our kernels carry a message of this many chunks, unless times say otherwise.
pub(crate) fn is_small(ranks: usize, chunks: usize) -> bool {
    chunks * CHUNK <= small_bytes(ranks)
}

/// The most memory that the routes take on a card that can hold `resident` blocks of a rank at once.
pub(crate) fn footprint(ranks: usize, resident: usize, traffic: Traffic, has_library: bool) -> Bytes {
    let mailbox = Geometry::new(ranks, resident, traffic).bytes();
    let wire = wire_chunks(ranks, traffic) * CHUNK;
    let own = Bytes((mailbox.next_multiple_of(2 << 20) + wire.next_multiple_of(2 << 20)) as u64);
    if has_library { own + LIBRARY_RESERVE } else { own }
}

impl Switchboard {
    pub(crate) fn new(members: Vec<Member>, library: CollectiveLibrary) -> Self {
        Self { members, library, api: OnceLock::new(), failed: Mutex::default() }
    }

    fn shares_a_card(&self) -> bool {
        self.members.iter().any(|member| member.sharers(&self.members) > 1)
    }

    /// The library, if it can serve. It refuses two ranks on a card, and adds in an order that depends on a
    /// message's size.
    fn api(&self, settings: Settings) -> Option<Api> {
        if self.shares_a_card() || settings.batch_invariant {
            return None;
        }
        *self.api.get_or_init(|| Api::find(&self.library))
    }

    /// Ranks that share a card have no link to hide, and their second streams may not run side by side.
    pub(crate) fn part_rows(&self) -> Result<usize> {
        let parse = |text: &str| match text {
            "off" => Some(usize::MAX),
            _ => text.parse().ok().filter(|&rows| rows > 0),
        };
        let rows = setting(PART_ROWS_VARIABLE, "a positive number of rows, or off", parse)?;
        Ok(if self.shares_a_card() { usize::MAX } else { rows.unwrap_or(PART_ROWS) })
    }

    /// The most memory that the routes take on a rank's card.
    pub(crate) fn footprint(&self, traffic: Traffic, settings: Settings) -> Bytes {
        footprint(self.members.len(), resident_blocks(&self.members), traffic, self.api(settings).is_some())
    }

    /// Whether every card claims that it can write to every other.
    fn enable_peers(&self) -> Result<bool> {
        let cards: Vec<_> = self.members.iter().map(|member| member.index).collect();
        for member in &self.members {
            for &other in cards.iter().filter(|&&other| other != member.index) {
                if !member.driver.enable_peer(other)? {
                    tracing::info!("GPU {} has no peer access to GPU {other}", member.index);
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn has_failed(&self, name: &str) -> bool {
        self.failed.lock().contains(name)
    }

    fn give_up(&self, name: &str, error: &Error, help: &str) {
        tracing::warn!(
            "LINK TEST FAILED: {name} will not be used between the ranks: {}\n  help: {help}",
            error.message
        );
        self.failed.lock().insert(name.to_owned());
    }

    fn attempt<R: Route + 'static>(
        &self,
        name: &str,
        demands: Demands,
        build: impl Fn(&[Arc<Stream>]) -> Result<R>,
    ) -> Result<Proven> {
        let proven = prove(&self.members, name, demands, |streams| Ok(Arc::new(build(streams)?)))?;
        let times = timed_sizes(demands.timed_sum).zip(&proven.times);
        let times: Vec<_> =
            times.map(|(size, time)| format!("{time:.1?} for {}", Bytes((size * CHUNK) as u64))).collect();
        if !times.is_empty() {
            tracing::info!("a sum through {name} takes {}", times.join(", "));
        }
        Ok(proven)
    }

    fn peer_memory(&self, traffic: Traffic, demands: Demands) -> Option<Proven> {
        const HELP: &str = "peer writes over PCIe often fail under an IOMMU or ACS: turn those off, or pass \
                            --disable-custom-all-reduce to skip this test";
        if self.has_failed(PEER_MEMORY) {
            return None;
        }
        let build = |streams: &[_]| Mailboxes::new(&self.members, streams, traffic, false);
        let tried = self
            .enable_peers()
            .and_then(|is_claimed| is_claimed.then(|| self.attempt(PEER_MEMORY, demands, build)).transpose());
        tried.inspect_err(|error| self.give_up(PEER_MEMORY, error, HELP)).ok().flatten()
    }

    fn library(&self, api: Api, traffic: Traffic, demands: Demands) -> Option<Proven> {
        let name = api.title();
        if self.has_failed(&name) {
            return None;
        }
        if self.has_failed(PEER_MEMORY) && std::env::var(NO_PEERS_VARIABLE).as_deref() != Ok("1") {
            tracing::warn!(
                "{name} will not be used, because it would trust the same peer access\n  \
                 help: set {NO_PEERS_VARIABLE}=1 to use it without"
            );
            self.failed.lock().insert(name);
            return None;
        }
        let build = |streams: &[_]| {
            let nccl = Nccl::start(api, &self.members, traffic.dtype, demands.deadline)?;
            Wire::new(&self.members, streams, traffic, nccl)
        };
        let help = format!("set NCCL_DEBUG=WARN to see why; if it hangs, try {NO_PEERS_VARIABLE}=1");
        let demands = Demands { longest_sum: traffic.sum_chunks.min(LONGEST_TRIAL / CHUNK), ..demands };
        self.attempt(&name, demands, build).inspect_err(|error| self.give_up(&name, error, &help)).ok()
    }

    fn host_memory(&self, traffic: Traffic, demands: Demands) -> Result<Proven> {
        self.attempt(HOST_MEMORY, demands, |streams| Mailboxes::new(&self.members, streams, traffic, true))
    }

    /// The faster place for our kernels' mailboxes. Both give the same bits.
    fn mailboxes(&self, traffic: Traffic, demands: Demands) -> Option<Proven> {
        let peers = self.peer_memory(traffic, demands);
        if demands.timed_sum == 0 || self.has_failed(HOST_MEMORY) {
            return peers;
        }
        // Its failure is worth a warning only where it is needed, and `through_host` then gives one.
        let missed = |error: &Error| tracing::info!("{HOST_MEMORY} was not timed: {}", error.message);
        match (peers, self.host_memory(traffic, demands).inspect_err(missed).ok()) {
            (Some(peers), Some(host)) if is_clearly_faster(&host.times, &peers.times) => Some(host),
            (peers, host) => peers.or(host),
        }
    }

    fn through_host(&self, traffic: Traffic, brief: Demands, long: Demands) -> Result<Proven> {
        const HELP: &str = "copies will serve, which are slower; under WSL2 this is expected";
        let members = &self.members;
        if !self.has_failed(HOST_MEMORY) {
            match self.host_memory(traffic, brief) {
                Ok(proven) => return Ok(proven),
                Err(error) => self.give_up(HOST_MEMORY, &error, HELP),
            }
        }
        let build = |streams: &[_]| {
            Wire::new(members, streams, traffic, HostCopies::new(members.len(), traffic.dtype))
        };
        self.attempt(HOST_COPIES, Demands { graphs: false, timed_sum: 0, ..long }, build).map_err(
            |mut error| {
                error.message =
                    format!("no route joins the ranks, not even {HOST_COPIES}: {}", error.message);
                error
            },
        )
    }

    /// Each rank's links, in rank order. No collective is left running.
    pub(crate) fn connect(
        &self,
        traffic: Traffic,
        settings: Settings,
        is_timed: bool,
    ) -> Result<(Arc<Network>, Vec<Links>)> {
        let (ranks, part_rows) = (self.members.len(), self.part_rows()?);
        let patience = seconds(TIMEOUT_VARIABLE, 1.0..=86_400.0)?.unwrap_or(DEFAULT_TIMEOUT);
        let Settings { graphs, custom_all_reduce, .. } = settings;
        // Between two ranks a second round saves no bytes.
        let one_shot_bytes = match (custom_all_reduce, ranks) {
            (false, _) => 0,
            (true, 2) => usize::MAX,
            (true, _) => small_bytes(ranks),
        };
        let has_choice = custom_all_reduce && !self.shares_a_card();
        let timed_sum = if is_timed && has_choice { traffic.sum_chunks } else { 0 };
        // Our kernels' trial should take milliseconds, but the library takes seconds to start and to connect.
        let usual = patience.max(DEFAULT_TIMEOUT);
        let brief = Demands {
            graphs,
            one_shot_bytes,
            timed_sum,
            longest_sum: 0,
            patience: usual / 30,
            deadline: usual / 6,
        };
        let long = Demands { patience, deadline: patience.max(brief.deadline), ..brief };

        let ours = if custom_all_reduce { self.mailboxes(traffic, brief) } else { None };
        let library = self.api(settings).and_then(|api| self.library(api, traffic, long));
        let (small, small_bytes, large) = match (ours, library) {
            (Some(ours), Some(library)) => {
                let sizes = Vec::from_iter(timed_sizes(timed_sum));
                match crossover(&sizes, &ours.times, &library.times, small_bytes(ranks)) {
                    0 => (library, usize::MAX, None),
                    usize::MAX => (ours, usize::MAX, None),
                    bytes => (ours, bytes, Some(library)),
                }
            }
            (Some(only), None) | (None, Some(only)) => (only, usize::MAX, None),
            (None, None) => (self.through_host(traffic, brief, long)?, usize::MAX, None),
        };

        let describe = |Proven { name, is_capturable, .. }: &Proven| match graphs && !*is_capturable {
            true => format!("{name} (outside graphs)"),
            false => name.clone(),
        };
        let description = match &large {
            Some(large) => {
                format!("{} up to {} KiB, then {}", describe(&small), small_bytes >> 10, describe(large))
            }
            None => describe(&small),
        };
        tracing::info!("collectives between {ranks} ranks: {description}");

        let watched: Arc<OnceLock<Weak<Network>>> = Arc::default();
        let weak = watched.clone();
        let watchdog = Watchdog::start(ranks, patience, move |is_first_time| {
            if let Some(network) = weak.get().and_then(Weak::upgrade) {
                network.overdue(is_first_time);
            }
        })?;
        let network = Arc::new(Network {
            large: large.unwrap_or_else(|| small.clone()),
            small,
            small_bytes,
            one_shot_bytes,
            patience,
            description,
            stopped: OnceLock::new(),
            watchdog,
            meeting: OnceLock::new(),
        });
        let _ = watched.set(Arc::downgrade(&network));
        let links = |(rank, stream)| Links { rank, network: network.clone(), stream, part_rows };
        let links = network.small.streams.iter().cloned().enumerate().map(links).collect();
        Ok((network, links))
    }
}
