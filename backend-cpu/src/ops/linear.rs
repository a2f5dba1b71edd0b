//! `Linear`, whose kernels are in [`crate::matmul`].

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::{self, Linear};

use super::{Launch, Lower, Needs, Target};
use crate::executor::Device;
use crate::format::Format;
use crate::matmul::{Epilogue, Matmul, Workplace};
use crate::simd::Simd;
use crate::weights::{self, MatrixId};

impl Lower for Linear {
    type State = ();

    fn needs(&self, Target { program, limits, tiles, .. }: Target<'_>) -> Needs {
        let (input, encoding) =
            (program.shape(self.input), program.weight(self.weight).encoding().expect("it is a matrix"));
        Needs {
            thread_scratch: weights::product_scratch(input.width),
            workspace: limits.rows(input.rows).saturating_mul(weights::workspace_row(encoding, input.width)),
            streams: Some(matrix(self)),
            kernel: Some(weights::kernel_variant(encoding)),
            can_write_tiles: self.epilogue.gated,
            can_read_tiles: tiles.filter(|&tiles| weights::takes_tiles(encoding, tiles)).map(|_| self.input),
            ..Needs::default()
        }
    }

    fn run<S: Simd, F: Format>(
        &self,
        (): &mut (),
        device: &mut Device<S, F>,
        Launch { is_tiled, tiling, .. }: Launch<'_>,
    ) -> Result<()> {
        let Device { simd, multiplier, settings, reading, threads, weights, values, workspace, .. } = device;
        let (input, out) = (&*values.get(self.input), &mut *values.get_mut(self.out));
        if input.is_empty() {
            return Ok(());
        }
        let ops::Epilogue { bias, scale, activation, .. } = self.epilogue;
        let epilogue =
            Epilogue { bias: bias.map(|bias| weights.vector(bias)), scale, activation, limit: None };
        let op = Matmul {
            input,
            matrix: matrix(self),
            epilogue,
            reading: *reading,
            is_tiled,
            tiling,
            groups: None,
        };
        let at = Workplace {
            form: settings.form,
            batch_invariant: settings.batch_invariant,
            pool: threads,
            workspace,
        };
        weights.multiply((*simd, &**multiplier), at, op, out)
    }
}

fn matrix(op: &Linear) -> MatrixId {
    MatrixId { weight: op.weight, gated: op.epilogue.gated }
}
