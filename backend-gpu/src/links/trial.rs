//! Tries a route with known values, and times it, before it serves. A link may be advertised and still lose or
//! hold up what is written to it, so the ranks run on threads and streams that can be abandoned.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::crossover::timed_sizes;
use super::message::{CHUNK, Content, Message};
use super::waiting::{Meeting, spawn, within};
use super::{Call, Member, Proven, Route, read_stop_word, timed_out};
use crate::abi::{Columns, stride_of};
use crate::device::{Allocation, Event, Graph, Modules, Queue, Stream, StuckStream};

/// Both parities of the mailboxes are used twice, and a graph is replayed on new values.
const ROUNDS: usize = 2;
/// Elements of a sum that takes several blocks and fills the last only in part.
const SUM_ELEMENTS: usize = 4416;
/// Of each rank's part of a gather. The width is odd, and the result is cut short, as for a vocabulary.
const ROWS: usize = 4;
const WIDTH: usize = 301;

/// Long sums repeat their values with this period, which divides no size that a library would cut at.
const PERIOD: usize = 8191;

/// Sums in one timed run, so that the gap before a launch counts for little.
const TIMED_SUMS: u32 = 8;

/// What a trial asks of a route.
#[derive(Clone, Copy)]
pub(super) struct Demands {
    pub(super) graphs: bool,
    /// The largest sum that takes one round.
    pub(super) one_shot_bytes: usize,
    /// Sums are timed for a model whose longest has this many chunks, or not at all if it is 0.
    pub(super) timed_sum: usize,
    /// Longer sums are tried too, up to this many chunks. NCCL picks its algorithm by a message's size, and
    /// allocates for each at its first use, which must not be in a capture or beside a spinning kernel.
    pub(super) longest_sum: usize,
    /// For one wait of a rank for another.
    pub(super) patience: Duration,
    /// For the whole trial.
    pub(super) deadline: Duration,
}

/// Tries the route that `build` makes over the ranks' streams. One that fails only
/// inside a graph is made afresh, to serve eagerly.
pub(super) fn prove(
    members: &[Member],
    name: &str,
    demands: Demands,
    build: impl Fn(&[Arc<Stream>]) -> Result<Arc<dyn Route>>,
) -> Result<Proven> {
    let streams = members.iter().map(|member| Stream::new(&member.driver)).collect::<Result<Vec<_>>>()?;
    let route = build(&streams)?;
    let benches = members
        .iter()
        .zip(&streams)
        .map(|(member, stream)| Bench::new(member, stream, members.len(), demands));
    let benches = benches.collect::<Result<_>>()?;
    let passed_eagerly = Arc::new(AtomicBool::new(false));
    let meeting = Meeting::new(members.len());
    let trial = Trial { route, benches, meeting, demands, passed_eagerly: passed_eagerly.clone() };
    match trial.hold() {
        Ok((route, times)) => {
            Ok(Proven { name: name.into(), route, is_capturable: demands.graphs, times, streams })
        }
        Err(error) if demands.graphs && passed_eagerly.load(Ordering::Relaxed) => {
            tracing::warn!("{name} failed inside a graph, so its steps will run eagerly: {}", error.message);
            prove(members, name, Demands { graphs: false, ..demands }, build)
        }
        Err(error) => Err(error),
    }
}

/// One rank's buffers.
struct Bench {
    stream: Arc<Stream>,
    /// One for each way to sum.
    sums: [Allocation; 2],
    part: Allocation,
    whole: Allocation,
    long_sum: Allocation,
    /// Unloading waits for the card, so a trial that is stuck must keep the kernels loaded.
    _modules: Arc<Modules>,
}

fn whole_width(ranks: usize) -> usize {
    ranks * WIDTH - 2
}

impl Bench {
    fn new(member: &Member, stream: &Arc<Stream>, ranks: usize, demands: Demands) -> Result<Self> {
        let floats = |count: usize| Allocation::zeroed(stream, 4 * count);
        Ok(Self {
            stream: stream.clone(),
            sums: [floats(SUM_ELEMENTS)?, floats(SUM_ELEMENTS)?],
            part: floats(ROWS * stride_of(WIDTH))?,
            whole: floats(ROWS * stride_of(whole_width(ranks)))?,
            long_sum: floats(8 * timed_sizes(demands.timed_sum).fold(demands.longest_sum, usize::max))?,
            _modules: member.modules.clone(),
        })
    }
}

/// A whole number below 8, so that the sum over 32 ranks is exact in any order and format.
fn value(round: usize, rank: usize, index: usize) -> f32 {
    let mixed = ((index + 7919 * rank + 104_729 * round) as u32).wrapping_mul(0x9e37_79b9);
    ((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 29) as f32
}

/// Padded rows of `width` columns.
fn rows(width: usize, element: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    let places = (0..ROWS).flat_map(|row| (0..stride_of(width)).map(move |column| (row, column)));
    places.map(|(row, column)| if column < width { element(row, column) } else { 0.0 }).collect()
}

fn expect(what: &str, buffer: &Allocation, expected: &[f32]) -> Result<()> {
    let mut found = vec![0.0f32; expected.len()];
    buffer.read(0, bytemuck::cast_slice_mut(&mut found))?;
    let Some((found, expected)) = found.iter().zip(expected).find(|(found, expected)| found != expected)
    else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Device, format!("{what} gave {found} in place of {expected}")))
}

struct Trial {
    route: Arc<dyn Route>,
    benches: Vec<Bench>,
    meeting: Meeting,
    demands: Demands,
    passed_eagerly: Arc<AtomicBool>,
}

impl Trial {
    /// Gives the route back if it passes, with the slowest rank's times.
    fn hold(self) -> Result<(Arc<dyn Route>, Vec<Duration>)> {
        let (trial, (answer, answers)) = (Arc::new(self), channel());
        let deadline = trial.demands.deadline;
        let (end, mut threads) = (Instant::now() + deadline, vec![]);
        let started = (0..trial.benches.len()).try_for_each(|rank| {
            let (trial, answer) = (trial.clone(), answer.clone());
            spawn(move || _ = answer.send(trial.take_part(rank))).map(|thread| threads.push(thread))
        });
        let outcome = started.and_then(|()| {
            let none = vec![Duration::ZERO; timed_sizes(trial.demands.timed_sum).count()];
            threads.iter().try_fold(none, |slowest, _| {
                let answer = answers.recv_timeout(end.saturating_duration_since(Instant::now()));
                let times = answer.map_err(|_| timed_out("a checked sum did not end", deadline))??;
                Ok(slowest.into_iter().zip(times).map(|(slowest, time)| slowest.max(time)).collect())
            })
        });
        let suspicion = outcome.is_err().then(StuckStream::suspect);
        let outcome = outcome.map(|times| (trial.route.clone(), times));
        // If this never ends, it keeps all that the stuck kernels use.
        let _ = within(deadline, move || {
            if suspicion.is_some() {
                trial.meeting.call_off();
                trial.route.clone().stop();
            }
            threads.into_iter().for_each(|thread| _ = thread.join());
            trial.benches.iter().for_each(|bench| _ = bench.stream.synchronize());
            drop(suspicion);
            drop(trial);
            Ok(())
        });
        outcome
    }

    /// Gives the rank's time for each of the timed sizes.
    fn take_part(&self, rank: usize) -> Result<Vec<Duration>> {
        for round in 0..ROUNDS {
            self.check_round(rank, round, || self.queue_collectives(rank))?;
        }
        let lengths = std::iter::successors(Some(self.demands.longest_sum), |chunks| Some(chunks / 4));
        for chunks in lengths.take_while(|&chunks| 8 * chunks > SUM_ELEMENTS) {
            self.check_long_sum(rank, chunks)?;
        }
        // A driver may wait for the whole card while it makes or frees a graph, so no rank spins meanwhile.
        self.meeting.attend(self.demands.deadline)?;
        self.passed_eagerly.store(true, Ordering::Relaxed);
        if self.demands.graphs {
            let graph = Graph::capture(&self.benches[rank].stream, || self.queue_collectives(rank))?;
            for round in ROUNDS..2 * ROUNDS {
                // SAFETY: the graph's buffers and route are this trial's.
                self.check_round(rank, round, || unsafe { graph.launch() })?;
            }
            self.meeting.attend(self.demands.deadline)?;
        }
        timed_sizes(self.demands.timed_sum).map(|chunks| self.time_sum(rank, chunks)).collect()
    }

    /// The card's time for one sum, made as a step would make it.
    fn time_sum(&self, rank: usize, chunks: usize) -> Result<Duration> {
        let (bench, meet) = (&self.benches[rank], || self.meeting.attend(self.demands.deadline));
        let one_shot = chunks * CHUNK <= self.demands.one_shot_bytes;
        let queue_sums = || (0..TIMED_SUMS).try_for_each(|_| self.queue_long_sum(rank, chunks, one_shot));
        // Zeros stay finite however often they are added.
        bench.long_sum.fill(0, 0, 32 * chunks)?;
        meet()?;
        // NCCL allocates at the first sum of a size.
        self.queue_long_sum(rank, chunks, one_shot)?;
        bench.stream.synchronize()?;
        meet()?;
        let graph = self.demands.graphs.then(|| Graph::capture(&bench.stream, queue_sums)).transpose()?;
        meet()?;
        let run = || {
            match &graph {
                // SAFETY: the graph's buffer and route are this trial's.
                Some(graph) => unsafe { graph.launch() },
                None => queue_sums(),
            }?;
            Event::now(&bench.stream)
        };
        // The first run brings the ranks into step, and is not timed.
        let [start, middle, end] = [run()?, run()?, run()?];
        let time = end.since(&middle)?.min(middle.since(&start)?);
        self.check_stop_word(rank)?;
        meet().map(|()| time / TIMED_SUMS)
    }

    fn queue_long_sum(&self, rank: usize, chunks: usize, one_shot: bool) -> Result<()> {
        let Bench { stream, long_sum, .. } = &self.benches[rank];
        let queue = &mut Queue::new(stream);
        let call = &mut Call { rank, queue, patience: self.demands.patience, one_shot };
        let content = Content::sum(long_sum.pointer(), 0.25, false);
        // SAFETY: the buffer holds the longest sum, and waits for the stream.
        unsafe { self.route.carry(call, Message { chunks, content }) }
    }

    /// The rank's stream must be idle.
    fn check_stop_word(&self, rank: usize) -> Result<()> {
        let Some(stop) = self.route.stop_word(rank) else { return Ok(()) };
        let mut word = [0; 4];
        stop.read(0, &mut word)?;
        read_stop_word(u32::from_le_bytes(word), self.demands.patience)
    }

    fn queue_collectives(&self, rank: usize) -> Result<()> {
        let Bench { stream, sums, part, whole, .. } = &self.benches[rank];
        let queue = &mut Queue::new(stream);
        let sum = |values: &Allocation| Content::sum(values.pointer(), 0.25, false);
        let out_width = whole_width(self.benches.len()) as u32;
        let columns = Columns { out: whole.pointer(), width: WIDTH as u32, out_width };
        for (chunks, content, one_shot) in [
            (SUM_ELEMENTS / 8, sum(&sums[0]), self.demands.one_shot_bytes > 0),
            (SUM_ELEMENTS / 8, sum(&sums[1]), false),
            (ROWS * stride_of(WIDTH) / 4, Content::Gather { input: part.pointer(), columns }, false),
        ] {
            let call = &mut Call { rank, queue, patience: self.demands.patience, one_shot };
            // SAFETY: the messages are the size of the bench's buffers, which wait for the stream.
            unsafe { self.route.carry(call, Message { chunks, content }) }?;
        }
        Ok(())
    }

    fn check_long_sum(&self, rank: usize, chunks: usize) -> Result<()> {
        let Bench { stream, long_sum, .. } = &self.benches[rank];
        let sum_over = |ranks: Range<usize>| {
            let sum = |index| ranks.clone().map(|rank| value(0, rank, index)).sum::<f32>();
            let mut values = (0..PERIOD).map(sum).collect::<Vec<_>>().repeat((8 * chunks).div_ceil(PERIOD));
            values.truncate(8 * chunks);
            values
        };
        long_sum.write(bytemuck::cast_slice(&sum_over(rank..rank + 1)))?;
        self.meeting.attend(self.demands.deadline)?;
        self.queue_long_sum(rank, chunks, false)?;
        stream.synchronize()?;
        expect("a long sum", long_sum, &sum_over(0..self.benches.len()))
    }

    fn check_round(&self, rank: usize, round: usize, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let (bench, ranks) = (&self.benches[rank], self.benches.len());
        let terms: Vec<_> = (0..SUM_ELEMENTS).map(|index| value(round, rank, index)).collect();
        bench.sums.iter().try_for_each(|values| values.write(bytemuck::cast_slice(&terms)))?;
        let part = |rank, row, column| value(round, rank, row * WIDTH + column);
        bench.part.write(bytemuck::cast_slice(&rows(WIDTH, |row, column| part(rank, row, column))))?;

        self.meeting.attend(self.demands.deadline)?;
        run()?;
        // A copy to ordinary memory may wait with a lock that a rank on the same card needs for its launches.
        bench.stream.synchronize()?;
        self.check_stop_word(rank)?;
        let sum = |index| (0..ranks).map(|rank| value(round, rank, index)).sum();
        let sums: Vec<f32> = (0..SUM_ELEMENTS).map(sum).collect();
        bench.sums.iter().try_for_each(|values| expect("a sum", values, &sums))?;
        let whole = rows(whole_width(ranks), |row, column| part(column / WIDTH, row, column % WIDTH));
        expect("a gather", &bench.whole, &whole)
    }
}
