//! The open processor.

use std::marker::PhantomData;
use std::sync::Arc;
use std::thread;

use everyarch_backend_api::conformance::SelfTests;
use everyarch_backend_api::{
    Backend, Bytes, DType, DeviceInfo, Encoding, Error, ErrorKind, Executor, Footprint, Form, Limits, Memory,
    Peaks, Program, Result, Settings, Shard, join_ranks,
};

use crate::executor::{self, Instructions};
use crate::format::{Bf16, F16, F32, Format};
use crate::links::{Exchange, Link};
use crate::simd::{Lanes, Portable, Simd};
use crate::threads::Threads;
use crate::weights::quantised::{Multiplier, in_floats};
use crate::{BACKEND, CAPABILITIES, Level, Options, host, peaks, self_test};

/// f16 and f32 programs run on `S`, and bf16 programs on `B` in the layout `F`.
#[derive(Clone)]
struct Cpu<S, B, F> {
    f16: Instructions<S>,
    f32: Instructions<S>,
    bf16: Instructions<B>,
    layout: PhantomData<fn() -> F>,
    /// Over all ranks.
    threads: usize,
    ranks: usize,
    info: DeviceInfo,
    /// `None` if every program may trust the tuned kernels.
    self_tests: Option<Arc<SelfTests>>,
}

/// Opens the processor with these options, whatever the environment says.
pub fn open_with(options: Options) -> Result<Box<dyn Backend>> {
    options.check()?;
    let open = |options: Options| {
        at_level(options).ok_or_else(|| {
            let message = format!("this processor ({}) has no {}", host::processor_name(), options.level);
            Error::new(ErrorKind::Unsupported, message).help(Level::advice())
        })
    };
    if options.level == Level::Amx && !self_test::amx_passes(&*open(options.threads(1).ranks(1))?)? {
        return open(options.level(Level::Avx512Vnni));
    }
    open(options)
}

/// The backend, if the processor has its level.
fn at_level(options: Options) -> Option<Box<dyn Backend>> {
    #[cfg(target_arch = "x86_64")]
    use crate::{
        format::PairedBf16,
        simd::{Amx, Avx2, Avx512, Avx512Bf16, Vnni, Zen},
        weights::quantised::{in_integers, on_amx},
    };

    #[cfg(target_arch = "x86_64")]
    fn alone<S: Simd>(options: Options, s: S) -> Box<dyn Backend> {
        boxed::<Bf16, _, _>(options, s, s, both(in_integers::<false>(s, s)))
    }
    match options.level {
        #[cfg(target_arch = "x86_64")]
        Level::Amx => {
            // SAFETY: whoever set the option vouched for the instructions.
            let amx = if options.trapped_amx { unsafe { Amx::assume() } } else { Amx::detect()? };
            let (bf16, integers) =
                (Avx512Bf16::detect()?.with(amx), in_integers::<false>(Vnni::detect()?, Avx512::detect()?));
            let narrow = [Arc::clone(&integers), on_amx(bf16, integers)];
            Some(boxed::<PairedBf16<true>, _, _>(options, Avx512::detect()?, bf16, narrow))
        }
        #[cfg(target_arch = "x86_64")]
        Level::Avx512Bf16 => {
            let s = Zen::detect()?;
            Some(boxed::<PairedBf16<false>, _, _>(
                options,
                Avx512::detect()?,
                s,
                both(in_integers::<true>(s, Avx512::detect()?)),
            ))
        }
        #[cfg(target_arch = "x86_64")]
        Level::Avx512Vnni => {
            let s = Avx512::detect()?;
            Some(boxed::<Bf16, _, _>(options, s, s, both(in_integers::<false>(Vnni::detect()?, s))))
        }
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => Some(alone(options, Avx512::detect()?)),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => Some(alone(options, Avx2::detect()?)),
        level => (level == Level::Portable)
            .then(|| boxed::<Bf16, _, _>(options, Portable, Portable, both(in_floats(Portable)))),
    }
}

fn both(multiplier: Arc<dyn Multiplier>) -> [Arc<dyn Multiplier>; 2] {
    [Arc::clone(&multiplier), multiplier]
}

/// The multipliers are for the quantised matrices of 16-bit programs.
pub(crate) fn boxed<F: Format, S: Simd, B: Simd>(
    Options { level, threads, ranks, .. }: Options,
    simd: S,
    bf16: B,
    [of_f16, of_bf16]: [Arc<dyn Multiplier>; 2],
) -> Box<dyn Backend> {
    let each = Threads::shared(threads, ranks).count;
    let (plural, share) = (if each == 1 { "" } else { "s" }, if ranks == 1 { "" } else { " a rank" });
    let info = DeviceInfo {
        backend: BACKEND,
        name: host::processor_name(),
        detail: format!("{level}, {each} thread{plural}{share}"),
        dtypes: &[DType::F16, DType::BF16, DType::F32],
        capabilities: CAPABILITIES,
    };
    Box::new(Cpu::<S, B, F> {
        f16: Instructions { level, simd, multiplier: of_f16 },
        f32: Instructions { level, simd, multiplier: in_floats(simd) },
        bf16: Instructions { level, simd: bf16, multiplier: of_bf16 },
        layout: PhantomData,
        threads,
        ranks,
        info,
        self_tests: (level == Level::Portable).then(Arc::default),
    })
}

impl<S: Simd, B: Simd, F: Format> Backend for Cpu<S, B, F> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn memory(&self) -> Result<Memory> {
        let (Memory { total, free }, ranks) = (host::memory(), self.ranks as u64);
        Ok(Memory { total: Bytes(total.0 / ranks), free: Bytes(free.0 / ranks) })
    }

    fn peaks(&self) -> Result<Peaks> {
        self.measure(DType::BF16, Encoding::Dense)
    }

    fn peaks_for(&self, program: &Program) -> Result<Peaks> {
        let encodings = program.weights().filter_map(|(_, weight)| weight.encoding());
        let fastest =
            encodings.max_by_key(|&encoding| (encoding == Encoding::W8A8, encoding != Encoding::Dense));
        self.measure(program.dtype(), fastest.unwrap_or(Encoding::Dense))
    }

    fn footprint(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<Footprint> {
        let threads = Threads::shared(self.threads, program.rank().count);
        Ok(executor::footprint(program, limits, settings.form, threads.count))
    }

    fn load(
        &self,
        shards: &[Shard<'_>],
        limits: &Limits,
        mut settings: Settings,
    ) -> Result<Box<dyn Executor>> {
        if let (Some(tests), Form::Tuned) = (&self.self_tests, settings.form) {
            let untested = Self { threads: 1, ranks: 1, self_tests: None, ..self.clone() };
            settings.form = self_test::trusted_form(tests, &untested, shards[0].program)?;
        }
        self.require_memory(shards, limits, settings)?;
        let threads = Threads::shared(self.threads, shards.len());
        let exchange = Exchange::new(shards, limits, threads)?;
        let Self { f16, bf16, f32, .. } = self;
        let load = |rank: usize| {
            let (shard, link) = (shards[rank], Link::new(&exchange, rank));
            match shard.program.dtype() {
                DType::F16 => f16.load::<F16>(threads, shard, link, limits, settings),
                DType::BF16 => bf16.load::<F>(threads, shard, link, limits, settings),
                DType::F32 => f32.load::<F32>(threads, shard, link, limits, settings),
            }
        };
        if shards.len() == 1 {
            return load(0);
        }
        let executors = at_once(shards.len(), load)?;
        join_ranks(executors, move || exchange.close())
    }
}

impl<S: Simd, B: Simd, F: Format> Cpu<S, B, F> {
    /// One rank's share of the rates that all the threads reach together.
    fn measure(&self, dtype: DType, encoding: Encoding) -> Result<Peaks> {
        let Self { f16, bf16, f32, .. } = self;
        let burst = || match (dtype, encoding) {
            (DType::BF16, Encoding::Dense) => peaks::dense_burst::<B, F::Left>(bf16.simd),
            (_, Encoding::Dense) => peaks::dense_burst::<S, Lanes>(f32.simd),
            (DType::F16, _) => f16.multiplier.burst(encoding),
            (DType::BF16, _) => bf16.multiplier.burst(encoding),
            (DType::F32, _) => f32.multiplier.burst(encoding),
        };
        let all = peaks::measure(bf16.simd, Threads::shared(self.threads, 1), &burst)?;
        let share = |rate: f64| rate / self.ranks as f64;
        Ok(Peaks { bandwidth: share(all.bandwidth), arithmetic: all.arithmetic.map(share) })
    }

    /// Reserving always succeeds, and the system would kill the process when it came to commit.
    fn require_memory(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<()> {
        let (mut weights, mut all, Memory { total, free }) = (Bytes(0), Bytes(0), host::memory());
        for shard in shards {
            let needs = self.footprint(shard.program, limits, settings)?;
            weights = weights + needs.weights;
            all = all + needs.weights + needs.scratch + needs.block * limits.blocks;
        }
        if weights > free {
            let message = format!("the weights need {weights}, but {free} of memory is free");
            return Err(Error::new(ErrorKind::OutOfMemory, message)
                .help("use a smaller model, or --quantization int8 or int4"));
        }
        if all > total {
            let message =
                format!("the weights, buffers and KV cache need {all}, but there is {total} of memory");
            return Err(Error::new(ErrorKind::OutOfMemory, message)
                .help("lower --max-total-tokens or --max-num-seqs"));
        }
        Ok(())
    }
}

/// Loads every rank on a thread of its own, because ranks read the same parts of the files.
fn at_once<T: Send>(ranks: usize, load: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let load = &load;
    thread::scope(|scope| {
        let spawn = |rank| {
            thread::Builder::new().spawn_scoped(scope, move || load(rank)).map_err(|error| {
                Error::new(ErrorKind::Device, format!("cannot start a thread for rank {rank}: {error}"))
            })
        };
        let loads = (0..ranks).map(spawn).collect::<Result<Vec<_>>>()?;
        let join = |load: thread::ScopedJoinHandle<'_, _>| {
            load.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        loads.into_iter().map(join).collect()
    })
}
