//! An mbarrier's counts.

/// The most arrivals, and the most bytes either way, that one can count.
const MOST: i64 = (1 << 20) - 1;

pub(super) struct Mbarrier {
    expected: u32,
    pending: u32,
    /// Those that have been announced, less those that have arrived.
    bytes: i64,
    /// How many phases have completed.
    pub(super) phase: u32,
}

impl Mbarrier {
    pub(super) fn new(expected: u32) -> Result<Self, String> {
        match (1..=MOST).contains(&expected.into()) {
            true => Ok(Self { expected, pending: expected, bytes: 0, phase: 0 }),
            false => Err(format!("an mbarrier cannot expect {expected} arrivals")),
        }
    }

    /// Changes the count of bytes and then that of arrivals. Returns whether this completes the phase.
    pub(super) fn count(&mut self, bytes: i64, arrivals: u32) -> Result<bool, String> {
        self.bytes += bytes;
        if self.bytes.abs() > MOST {
            return Err(format!("an mbarrier cannot count {} bytes", self.bytes));
        }
        self.pending =
            self.pending.checked_sub(arrivals).ok_or("more arrivals than the mbarrier's phase expects")?;
        let is_complete = self.pending == 0 && self.bytes == 0;
        if is_complete {
            (self.pending, self.phase) = (self.expected, self.phase + 1);
        }
        Ok(is_complete)
    }

    /// A parity names the current phase or the one before, even where that would come before the first.
    pub(super) fn has_completed(&self, parity: u32) -> bool {
        self.phase % 2 != parity
    }
}
