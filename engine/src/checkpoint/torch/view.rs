//! A tensor in a pickle: a view of a storage.

use std::ops::Range;

use safetensors::Dtype;

use super::pickle::{Global, Id, Object, Pickle};

const MAX_DIMENSIONS: usize = 8;

/// A tensor as PyTorch describes it. Its offset and strides are in elements.
pub(super) struct View<'a> {
    pub(super) storage: &'a str,
    pub(super) dtype: Dtype,
    offset: usize,
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
}

impl<'a> View<'a> {
    pub(super) fn new(pickle: &Pickle<'a>, mut id: Id) -> Option<Self> {
        let tuple = |id| match pickle.get(id) {
            Object::Tuple(items) => Some(&items[..]),
            _ => None,
        };
        let count = |id| match *pickle.get(id) {
            Object::Integer(value) => usize::try_from(value).ok(),
            _ => None,
        };
        let counts = |id| {
            let items = tuple(id).filter(|items| items.len() <= MAX_DIMENSIONS)?;
            items.iter().map(|&id| count(id)).collect::<Option<Vec<_>>>()
        };
        if let Object::Call(Global::RebuildParameter, arguments) = *pickle.get(id) {
            id = *tuple(arguments)?.first()?;
        }
        let Object::Call(Global::RebuildTensor, arguments) = *pickle.get(id) else { return None };
        // A seventh argument would mark the values as negated or conjugated.
        let &[storage, offset, shape, strides, _requires_grad, _hooks] = tuple(arguments)? else {
            return None;
        };
        let Object::Persistent(storage) = *pickle.get(storage) else { return None };
        let &[_kind, class, key, _device, _elements, ref part @ ..] = tuple(storage)? else { return None };
        // The older format adds `None`, where PyTorch 0.3 could name a part of another storage.
        if !part.iter().all(|&id| matches!(pickle.get(id), Object::Other)) {
            return None;
        }
        let (&Object::Global(Global::Storage(dtype)), &Object::Text(storage)) =
            (pickle.get(class), pickle.get(key))
        else {
            return None;
        };
        let view =
            Self { storage, dtype, offset: count(offset)?, shape: counts(shape)?, strides: counts(strides)? };
        (view.shape.len() == view.strides.len()).then_some(view)
    }

    /// Bytes in one value.
    pub(super) fn width(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    pub(super) fn is_row_major(&self) -> bool {
        let mut inner = 1_usize;
        let mut dimensions = self.shape.iter().zip(&self.strides).rev();
        self.shape.contains(&0)
            || dimensions.all(|(&size, &stride)| {
                let follows = size == 1 || stride == inner;
                inner = inner.saturating_mul(size);
                follows
            })
    }

    /// In its storage, from its first value to its last.
    pub(super) fn bytes(&self) -> Option<Range<u64>> {
        // An empty tensor's other sizes are multiplied too.
        self.shape.iter().try_fold(self.dtype.bitsize(), |bits, &size| bits.checked_mul(size.max(1)))?;
        if self.shape.contains(&0) {
            return Some(0..0);
        }
        let mut dimensions = self.shape.iter().zip(&self.strides);
        let last = dimensions.try_fold(self.offset, |last, (size, &stride)| {
            last.checked_add((size - 1).checked_mul(stride)?)
        })?;
        let byte = |element: usize| (element as u64).checked_mul(self.width() as u64);
        Some(byte(self.offset)?..byte(last.checked_add(1)?)?)
    }
}
