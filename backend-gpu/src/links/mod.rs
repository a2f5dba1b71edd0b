//! Carries `AllReduce` and `AllGather` between ranks, and sees that no rank waits for ever.
//!
//! `choice` picks the routes, once `trial` has proved and timed each and `crossover` has compared the times. A
//! route is either `mailbox`, where our kernels write to each other, or `wire`, where `nccl` or `copies` moves
//! what a kernel has packed. `overlap` says how a step is cut so that its sums run beside its arithmetic.

mod choice;
mod copies;
mod crossover;
mod mailbox;
mod message;
mod nccl;
pub(crate) mod overlap;
mod trial;
mod waiting;
mod wire;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use everyarch_backend_api::{Error, ErrorKind, Program, Result};

pub(crate) use choice::{Member, Switchboard, footprint, is_small};
pub(crate) use mailbox::MAX_RANKS;
pub(crate) use message::{Content, Message, MessageSize, Norm, Traffic, same_collectives};
pub use nccl::CollectiveLibrary;
pub(crate) use waiting::Watched;

use crate::DevicePointer;
use crate::device::{Allocation, Queue, Stream};
use crate::lowering::Launcher;
use crate::ops::linear::FEW_ROWS;
use crate::upload::Extent;
use message::CHUNK;
use waiting::{Meeting, TIMEOUT_VARIABLE, Watchdog};

/// One rank's part in one collective.
struct Call<'a> {
    rank: usize,
    queue: &'a mut Queue,
    /// How long it may wait for another rank.
    patience: Duration,
    /// A sum should take one round, at the cost of more bytes.
    one_shot: bool,
}

/// A way between the ranks, with what each of them needs to use it.
trait Route: Send + Sync {
    /// Queues a rank's part. Every rank makes the same calls, each from its own thread.
    ///
    /// # Safety
    ///
    /// The message must name memory of the rank's card, which outlives the stream's work.
    unsafe fn carry(&self, call: &mut Call<'_>, message: Message) -> Result<()>;

    /// The same for a sum and the norm that takes it, in one launch. `None` if the route cannot.
    ///
    /// # Safety
    ///
    /// As for `carry`, and the norm must be fit to launch.
    unsafe fn carry_to_norm(&self, _call: &mut Call<'_>, _sum: Message, _norm: &Norm) -> Option<Result<()>> {
        None
    }

    /// Ends every wait on the route, now and later. It must not itself wait long.
    fn stop(self: Arc<Self>);

    /// Where a rank's kernels say that they gave up a wait.
    fn stop_word(&self, _rank: usize) -> Option<&Allocation> {
        None
    }
}

/// A route that has passed its trial.
#[derive(Clone)]
struct Proven {
    name: String,
    route: Arc<dyn Route>,
    is_capturable: bool,
    /// Of a sum of each of the timed sizes, on the slowest rank.
    times: Vec<Duration>,
    /// The ranks' streams that it passed on.
    streams: Vec<Arc<Stream>>,
}

/// The routes of one model, which its ranks share. Their memory is freed when the last rank lets go, since
/// until then one may still be writing to another's.
pub(crate) struct Network {
    /// For messages of up to `small_bytes`.
    small: Proven,
    large: Proven,
    small_bytes: usize,
    one_shot_bytes: usize,
    patience: Duration,
    description: String,
    /// Why the ranks were stopped.
    stopped: OnceLock<Error>,
    watchdog: Watchdog,
    /// See [`Links::meet`].
    meeting: OnceLock<Meeting>,
}

impl Network {
    /// For a model in which any rank calls a library of products.
    pub(crate) fn hold_meetings(&self, ranks: usize) {
        self.meeting.get_or_init(|| Meeting::new(ranks));
    }

    pub(crate) fn stop(&self, why: Error) {
        if self.stopped.set(why).is_ok() {
            self.meeting.get().into_iter().for_each(Meeting::call_off);
            self.large.route.clone().stop();
            if !Arc::ptr_eq(&self.small.route, &self.large.route) {
                self.small.route.clone().stop();
            }
        }
    }

    /// A rank has been in one call for too long. The library's waits have no bound of their own, and a card
    /// can hang in a write. If stopping the ranks does not free it either, nothing in this process can.
    fn overdue(&self, is_first_time: bool) {
        let what = format!("a step through {} did not end", self.description);
        self.stop(timed_out(&what, self.patience));
        if let (false, Err(error)) = (is_first_time, self.check()) {
            eprintln!("error: a card is stuck and cannot be stopped, so the process ends: {error}");
            // SAFETY: it takes any status. `exit` would run the driver's handlers, which wait for the card.
            unsafe { libc::_exit(1) };
        }
    }

    fn route(&self, chunks: usize) -> &Proven {
        if chunks * CHUNK <= self.small_bytes { &self.small } else { &self.large }
    }

    fn check(&self) -> Result<()> {
        self.stopped.get().cloned().map_or(Ok(()), Err)
    }
}

pub(crate) fn another_rank_failed() -> Error {
    Error::new(ErrorKind::Device, "another rank failed")
}

fn timed_out(what: &str, patience: Duration) -> Error {
    Error::new(ErrorKind::Device, format!("{what} within {:.1} s", patience.as_secs_f64())).help(format!(
        "look for a failed card or link in `dmesg`; if the cards are only slow, raise {TIMEOUT_VARIABLE}"
    ))
}

/// What a stop word says: see `Mailboxes` in `kernels/ops/collective_mailbox.h`.
fn read_stop_word(word: u32, patience: Duration) -> Result<()> {
    match word {
        0 => Ok(()),
        u32::MAX => Err(another_rank_failed()),
        _ => Err(timed_out(&format!("nothing came from rank {}", word - 1), patience)),
    }
}

/// One rank's end of the network.
pub(crate) struct Links {
    rank: usize,
    network: Arc<Network>,
    /// The stream that the routes were proven on. Two ranks of one card need streams that run side by side,
    /// and a driver may put two others in one queue.
    pub(crate) stream: Arc<Stream>,
    /// For [`overlap::parts`].
    pub(crate) part_rows: usize,
}

impl Links {
    pub(crate) fn description(&self) -> String {
        self.network.description.clone()
    }

    /// Whether a graph can hold every collective of a step of this size.
    pub(crate) fn can_capture(&self, program: &Program, extent: Extent) -> bool {
        MessageSize::all(program).all(|size| self.network.route(size.chunks(extent)).is_capturable)
    }

    /// To be held through anything that may wait for the device.
    pub(crate) fn watch(&self) -> Watched {
        self.network.watchdog.watch(self.rank)
    }

    /// Waits until every rank has queued all that this one has, if a library may be called next. A library may
    /// load a kernel at any call, which waits for the card while it holds locks of the whole process. If the card
    /// were waiting for a rank that those locks keep from its launch, neither would ever go on.
    pub(crate) fn meet(&self, extent: Extent) -> Result<()> {
        let meeting = self.network.meeting.get().filter(|_| extent.rows > FEW_ROWS);
        meeting.map_or(Ok(()), |meeting| meeting.attend(self.network.patience))
    }

    /// Queues the launcher's rank's part in a collective. If it is to do a norm too, it says whether the route
    /// could, and queues nothing if not.
    pub(crate) fn carry(launcher: &mut Launcher<'_>, message: Message, norm: Option<&Norm>) -> Result<bool> {
        if launcher.queue.is_planned() {
            return Ok(true);
        }
        let alone = || Error::new(ErrorKind::Invalid, "a collective needs the other ranks' programs");
        let links = launcher.links.ok_or_else(alone)?;
        if message.chunks == 0 {
            return Ok(true);
        }
        let network = &*links.network;
        let (route, one_shot) =
            (&network.route(message.chunks).route, message.chunks * CHUNK <= network.one_shot_bytes);
        let call =
            &mut Call { rank: links.rank, queue: launcher.queue, patience: network.patience, one_shot };
        // SAFETY: the message and the norm name the program's buffers, which wait for the stream.
        let carried = unsafe {
            match norm {
                Some(norm) => route.carry_to_norm(call, message, norm),
                None => Some(route.carry(call, message)),
            }
        };
        let Some(carried) = carried else { return Ok(false) };
        network.check().and(carried)?;
        links.meet(launcher.upload.extent).map(|()| true)
    }

    /// Where the word that [`Self::check`] needs is, or null if it is always zero.
    pub(crate) fn stop_word(&self) -> DevicePointer {
        self.network.small.route.stop_word(self.rank).map(Allocation::pointer).unwrap_or_default()
    }

    /// Queues a copy of the word that [`Self::check`] needs.
    ///
    /// # Safety
    ///
    /// `word` has four bytes, and must be left alone until the stream has passed this point.
    pub(crate) unsafe fn report(&self, word: &mut [u8]) -> Result<()> {
        match self.network.small.route.stop_word(self.rank) {
            // SAFETY: the caller vouches for it.
            Some(stop) => unsafe { stop.download(0, word) },
            None => Ok(()),
        }
    }

    /// Fails if the steps that ended before `word` was copied may have had wrong sums.
    pub(crate) fn check(&self, word: u32) -> Result<()> {
        self.network.check()?;
        read_stop_word(word, self.network.patience)
    }
}
