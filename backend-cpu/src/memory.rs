//! Memory that is reserved at once and committed as it is touched, and a way for tasks to share it.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use everyarch_backend_api::{Bytes, Error, ErrorKind, Result};
use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};

/// The size of `count` values of `T`.
pub(crate) fn bytes_of<T>(count: usize) -> Bytes {
    Bytes(size_of::<T>() as u64) * count
}

/// A page-aligned array that starts as zeros. A page costs nothing until it is written.
pub(crate) struct Region<T> {
    map: MmapMut,
    element: PhantomData<T>,
}

impl<T: Pod> Region<T> {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let size = len.saturating_mul(size_of::<T>());
        let map = MmapOptions::new().len(size).no_reserve_swap().map_anon().map_err(|error| {
            Error::new(ErrorKind::OutOfMemory, format!("cannot reserve {}: {error}", bytes_of::<T>(len)))
                .help("lower --max-total-tokens, or raise the limit that `ulimit -v` shows")
        })?;
        Ok(Self { map, element: PhantomData })
    }

    /// Asks for huge pages, which spare a large array most misses of the address cache. It is then
    /// committed in steps of their size.
    pub(crate) fn with_huge_pages(self) -> Self {
        #[cfg(target_os = "linux")]
        if let Err(error) = self.map.advise(memmap2::Advice::HugePage) {
            tracing::debug!("no huge pages: {error}");
        }
        self
    }

    /// Gives the system back the pages that lie wholly among `elements`. They read as zeros again.
    pub(crate) fn discard(&mut self, elements: Range<usize>) {
        // SAFETY: `sysconf` only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = (elements.start * size_of::<T>()).next_multiple_of(page);
        let end = (elements.end * size_of::<T>()).min(self.map.len()) / page * page;
        if start < end {
            // SAFETY: the pages are in the map, nothing borrows it, and zeros are a valid `T`.
            let advised =
                unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
            if let Err(error) = advised {
                tracing::debug!("cannot give memory back: {error}");
            }
        }
    }
}

impl<T: Pod> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map)
    }
}

impl<T: Pod> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map)
    }
}

/// A slice that parallel tasks write, each in places of its own.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `part`'s callers give each element to one thread at a time, which is sending it.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// The same memory without its first `count` elements.
    pub(crate) fn after(&self, count: usize) -> Disjoint<'_, T> {
        assert!(count <= self.len);
        Disjoint { start: self.start.wrapping_add(count), len: self.len - count, borrow: PhantomData }
    }

    /// Where an element is, to prefetch it.
    #[inline(always)]
    pub(crate) fn address(&self, index: usize) -> *const u8 {
        self.start.wrapping_add(index).cast_const().cast()
    }

    /// Writes each value at `start` plus its `place`, with one check of the bounds where the places are constants.
    ///
    /// # Safety
    ///
    /// No other thread may use those elements.
    #[inline(always)]
    pub(crate) unsafe fn scatter<const N: usize>(
        &self,
        start: usize,
        place: impl Fn(usize) -> usize,
        values: [T; N],
    ) {
        let places: [usize; N] = std::array::from_fn(place);
        assert!(start <= self.len && places.into_iter().fold(0, usize::max) < self.len - start);
        for (place, value) in places.into_iter().zip(values) {
            // SAFETY: the place lies in the borrowed slice, and the caller has it to itself.
            unsafe { self.start.add(start + place).write(value) };
        }
    }

    /// The `len` elements from `start`.
    ///
    /// # Safety
    ///
    /// No other part that overlaps this one may be alive.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    #[inline(always)]
    pub(crate) unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// The same, for any number of tasks to read.
    ///
    /// # Safety
    ///
    /// No [part](Self::part) that overlaps these elements may be alive.
    #[inline(always)]
    pub(crate) unsafe fn shared(&self, start: usize, len: usize) -> &[T]
    where
        T: Sync,
    {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed slice, and nothing writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}

impl Disjoint<'_, u8> {
    /// The same memory from `offset` on, as other elements.
    pub(crate) fn cast<T: Pod>(&self, offset: usize) -> Disjoint<'_, T> {
        let start = self.start.wrapping_add(offset).cast::<T>();
        assert!(offset <= self.len && start.is_aligned());
        Disjoint { start, len: (self.len - offset) / size_of::<T>(), borrow: PhantomData }
    }
}

/// Cuts `len` elements off the front of `rest`.
#[inline(always)]
pub(crate) fn carve<'a, T>(rest: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    rest.split_off_mut(..len).expect("scratch memory is sized for the largest op")
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn discarded_pages_leave_memory_and_their_neighbours_stay() {
        // SAFETY: `sysconf` only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let mut region = Region::<u32>::new(2 * page).unwrap();
        region.fill(7);
        region.discard(page / 4 + 1..5 * page / 4 + 1);
        let mut resident = [0; 8];
        // SAFETY: the map has eight pages, and there is a byte for each.
        assert_eq!(unsafe { libc::mincore(region.as_mut_ptr().cast(), 8 * page, resident.as_mut_ptr()) }, 0);
        assert_eq!(resident, [1, 1, 0, 0, 0, 1, 1, 1]);
        assert_eq!(region.iter().filter(|&&value| value == 7).count(), 5 * page / 4);
    }
}
