//! Which instructions multiply a program's quantised matrices.

use std::marker::PhantomData;
use std::sync::Arc;

use everyarch_backend_api::blocks::Codes;
use everyarch_backend_api::{Encoding, Result};

use super::QuantisedMatrix;
use super::fixed_point::Integers;
use super::floats::Floats;
use super::product::{Products, Quantised};
use crate::matmul::{Matmul, Workplace};
use crate::simd::Simd;
use crate::weights::w8a8::{self, W8A8Matrix};

/// Runs a quantised `Linear`. It is chosen apart from the other ops' instructions, so that they are not
/// compiled again for a level that changes only this.
pub(crate) trait Multiplier: Send + Sync {
    fn multiply(&self, at: Workplace<'_>, op: Matmul<'_, QuantisedMatrix<'_>>, out: &mut [f32])
    -> Result<()>;

    /// A burst of its fastest products with `encoding`, for [`crate::peaks::measure`].
    fn burst(&self, encoding: Encoding) -> usize;

    fn multiply_w8a8(&self, at: Workplace<'_>, op: Matmul<'_, W8A8Matrix<'_>>, out: &mut [f32])
    -> Result<()>;
}

struct With<S, P> {
    s: S,
    /// What takes 8-bit floats, if `P` cannot.
    floats: Option<Arc<dyn Multiplier>>,
    products: PhantomData<fn() -> P>,
}

impl<S, P> With<S, P> {
    fn other_for(&self, encoding: Encoding) -> Option<&dyn Multiplier> {
        let is_fp8 = matches!(encoding, Encoding::Blocks(format) if format.codes == Codes::E4m3);
        self.floats.as_deref().filter(|_| is_fp8)
    }
}

impl<S: Simd, P: Products> Multiplier for With<S, P> {
    fn multiply(
        &self,
        at: Workplace<'_>,
        op: Matmul<'_, QuantisedMatrix<'_>>,
        out: &mut [f32],
    ) -> Result<()> {
        match self.other_for(op.matrix.layout.encoding) {
            Some(other) => other.multiply(at, op, out),
            None => op.map(|matrix| Quantised::<P>(matrix, PhantomData)).run(self.s, at, out),
        }
    }

    fn burst(&self, encoding: Encoding) -> usize {
        match self.other_for(encoding) {
            Some(other) => other.burst(encoding),
            None if encoding == Encoding::W8A8 => w8a8::burst(self.s),
            None => P::burst(self.s),
        }
    }

    fn multiply_w8a8(
        &self,
        at: Workplace<'_>,
        op: Matmul<'_, W8A8Matrix<'_>>,
        out: &mut [f32],
    ) -> Result<()> {
        w8a8::multiply(self.s, at, op, out)
    }
}

/// For f32 programs, for 8-bit floats, and for portable code, which is twice as slow in integers.
pub(crate) fn in_floats<S: Simd>(s: S) -> Arc<dyn Multiplier> {
    Arc::new(With::<S, Floats> { s, floats: None, products: PhantomData })
}

/// For 16-bit programs. See [`Integers`]. 8-bit floats do not fit in 16 bits, and are multiplied on `floats`.
pub(crate) fn in_integers<const WINOGRAD: bool>(s: impl Simd, floats: impl Simd) -> Arc<dyn Multiplier> {
    Arc::new(With::<_, Integers<WINOGRAD>> { s, floats: Some(in_floats(floats)), products: PhantomData })
}
