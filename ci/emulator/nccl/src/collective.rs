//! One rank's part in a collective. To its stream it is a kernel.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use everyarch_emulator_device::{
    AddressSpace, Counters, Faults, Kernel, LinkFault, NcclFault, Result, pause,
};
use half::{bf16, f16};

use crate::communicator::Communicator;

/// What an aborted collective leaves: a NaN in every format.
const UNDEFINED: u8 = 0xff;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operation {
    AllReduce,
    AllGather,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Element {
    F16,
    Bf16,
    F32,
}

/// What all ranks must agree on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Call {
    pub(crate) operation: Operation,
    /// The elements that each rank sends.
    pub(crate) count: usize,
    pub(crate) element: Element,
}

impl Call {
    fn name(&self) -> &'static str {
        match self.operation {
            Operation::AllReduce => "ncclAllReduce",
            Operation::AllGather => "ncclAllGather",
        }
    }

    fn input_bytes(&self) -> usize {
        self.count.saturating_mul(if self.element == Element::F32 { 4 } else { 2 })
    }

    /// The result, from every rank's input. A sum is rounded after each addition, as in a ring.
    pub(crate) fn combine(&self, mut inputs: Vec<Vec<u8>>) -> Result<Vec<u8>> {
        if self.operation == Operation::AllGather {
            return Ok(inputs.concat());
        }
        if Faults::get()?.nccl_has(NcclFault::Wrong) {
            inputs.pop();
        }
        macro_rules! add {
            ($type:ty, $sums:expr, $terms:expr) => {
                for (sum, &term) in $sums.as_chunks_mut().0.iter_mut().zip($terms.as_chunks().0) {
                    *sum = (<$type>::from_le_bytes(*sum) + <$type>::from_le_bytes(term)).to_le_bytes();
                }
            };
        }
        let mut sums = inputs.pop().unwrap_or_else(|| vec![0; self.input_bytes()]);
        for terms in inputs {
            match self.element {
                Element::F16 => add!(f16, sums, terms),
                Element::Bf16 => add!(bf16, sums, terms),
                Element::F32 => add!(f32, sums, terms),
            }
        }
        Ok(sums)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} of {} {:?}", self.name(), self.count, self.element)
    }
}

pub(crate) struct Collective {
    communicator: Arc<Communicator>,
    call: Call,
    from: u64,
    to: u64,
    output_bytes: usize,
    is_captured: bool,
}

impl Collective {
    /// The error says in words what is wrong with the buffers.
    pub(crate) fn new(
        communicator: Arc<Communicator>,
        call: Call,
        from: u64,
        to: u64,
        is_captured: bool,
    ) -> std::result::Result<Self, String> {
        let (place, parts) = match call.operation {
            Operation::AllReduce => (0, 1),
            Operation::AllGather => (communicator.rank, communicator.ranks),
        };
        let (input_bytes, output_bytes) = (call.input_bytes(), call.input_bytes().saturating_mul(parts));
        let memory = communicator.context.address_space();
        for (address, size) in [(from, input_bytes), (to, output_bytes)] {
            memory.find(address, size).map_err(|why| format!("{size} bytes are out of bounds: {why}"))?;
        }
        let overlap = from < to + output_bytes as u64 && to < from + input_bytes as u64;
        if overlap && from != to + (place * input_bytes) as u64 {
            return Err("the buffers overlap, and the call is not in place".to_owned());
        }
        communicator.captured.fetch_add(is_captured.into(), SeqCst);
        Ok(Self { communicator, call, from, to, output_bytes, is_captured })
    }
}

impl Drop for Collective {
    fn drop(&mut self) {
        self.communicator.captured.fetch_sub(self.is_captured.into(), SeqCst);
    }
}

/// NCCL trusts a link that is advertised, unless it is told not to use any.
fn hangs() -> Result<bool> {
    let faults = Faults::get()?;
    let uses_links = || std::env::var_os("NCCL_P2P_DISABLE").is_none_or(|value| value != "1");
    Ok(faults.nccl_has(NcclFault::Hang)
        || faults.link().is_some_and(|fault| fault != LinkFault::Slow) && uses_links())
}

impl Kernel for Collective {
    fn name(&self) -> &str {
        self.call.name()
    }

    fn run(&self, memory: &AddressSpace) -> Result<Counters> {
        let mut round = None;
        loop {
            if self.communicator.is_aborted() {
                memory.write(self.to, &vec![UNDEFINED; self.output_bytes])?;
                return Ok(Counters::default());
            }
            if round.is_none() && !hangs()? {
                let input = memory.read(self.from, self.call.input_bytes())?;
                round = Some(self.communicator.arrive(self.call, input)?);
            }
            if let Some(output) = round.as_ref().and_then(|round| round.output.get()) {
                memory.write(self.to, output)?;
                let [read, written] = [self.call.input_bytes(), output.len()].map(|bytes| bytes as u64);
                return Ok(Counters {
                    global_bytes_read: read,
                    global_bytes_written: written,
                    ..Counters::default()
                });
            }
            pause();
            memory.check()?;
        }
    }
}
