//! `Embed`, from a table that is packed as a `Linear` reads it, so that a tied head needs no copy.

use everyarch_backend_api::ops::Embed;
use everyarch_backend_api::{LAST_SAMPLED, Result};

use super::{Launch, Lower, Needs, Target};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::Simd;
use crate::threads::for_each_row;
use crate::weights::MatrixId;

impl Lower for Embed {
    type State = ();

    fn needs(&self, _: Target<'_>) -> Needs {
        Needs { looks_up: vec![MatrixId { weight: self.table, gated: false }], ..Needs::default() }
    }

    fn run<S: Simd, F: Format>(
        &self,
        (): &mut (),
        device: &mut Device<S, F>,
        Launch { step, .. }: Launch<'_>,
    ) -> Result<()> {
        let Device { simd, threads, weights, values, last_tokens, .. } = device;
        let (s, table) = (*simd, MatrixId { weight: self.table, gated: false });
        for_each_row(
            s,
            threads,
            &mut values.get_mut(self.out),
            values.width(self.out),
            #[inline(always)]
            |row, out, _| {
                let token = match step.tokens[row] {
                    LAST_SAMPLED => {
                        let sequence = step.sequences.partition_point(|sequence| sequence.rows.start < row);
                        last_tokens[step.sequences[sequence].slot.0 as usize]
                    }
                    token => token,
                };
                weights.look_up(s, table, token as usize, self.scale, out);
            },
        )
    }
}
