//! Which instructions multiply a program's quantised matrices.

use std::marker::PhantomData;
use std::sync::Arc;

use everyarch_backend_api::Result;

use super::IntegerMatrix;
use super::fixed_point::Integers;
use super::floats::Floats;
use super::product::{Products, Quantised};
use crate::matmul::{Matmul, Workplace};
use crate::simd::Simd;
use crate::weights::w8a8::{self, W8A8Matrix};

/// Runs a quantised `Linear`. It is chosen apart from the other ops' instructions, so that they are not
/// compiled again for a level that changes only this.
pub(crate) trait Multiplier: Send + Sync {
    fn multiply(&self, at: Workplace<'_>, op: Matmul<'_, IntegerMatrix<'_>>, out: &mut [f32]) -> Result<()>;

    /// A burst of its fastest products, for [`crate::peaks::measure`].
    fn burst(&self) -> usize;

    fn multiply_w8a8(&self, at: Workplace<'_>, op: Matmul<'_, W8A8Matrix<'_>>, out: &mut [f32])
    -> Result<()>;

    fn burst_w8a8(&self) -> usize;
}

struct With<S, P>(S, PhantomData<fn() -> P>);

impl<S: Simd, P: Products> Multiplier for With<S, P> {
    fn multiply(&self, at: Workplace<'_>, op: Matmul<'_, IntegerMatrix<'_>>, out: &mut [f32]) -> Result<()> {
        op.map(|matrix| Quantised::<P>(matrix, PhantomData)).run(self.0, at, out)
    }

    fn burst(&self) -> usize {
        P::burst(self.0)
    }

    fn multiply_w8a8(
        &self,
        at: Workplace<'_>,
        op: Matmul<'_, W8A8Matrix<'_>>,
        out: &mut [f32],
    ) -> Result<()> {
        w8a8::multiply(self.0, at, op, out)
    }

    fn burst_w8a8(&self) -> usize {
        w8a8::burst(self.0)
    }
}

/// For f32 programs, and for portable code, which is twice as slow in integers.
pub(crate) fn in_floats<S: Simd>(s: S) -> Arc<dyn Multiplier> {
    Arc::new(With::<S, Floats>(s, PhantomData))
}

/// For 16-bit programs. See [`Integers`].
pub(crate) fn in_integers<const WINOGRAD: bool>(s: impl Simd) -> Arc<dyn Multiplier> {
    Arc::new(With::<_, Integers<WINOGRAD>>(s, PhantomData))
}
