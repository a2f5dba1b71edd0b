//! The ways to run a product, and their names in the tuning cache and the environment.

use std::fmt;

use everyarch_backend_api::Result;

use super::wgmma;
use crate::setting;

pub(super) const LINEAR_VARIABLE: &str = "EVERYARCH_LINEAR";

/// Past this, merging the parts costs more than spreading them saves.
pub(super) const MAX_SPLITS: usize = 8;

/// One of the tuned kernels, in any layout of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub(crate) enum Variant {
    Narrow,
    Wide,
    Tall,
    Small,
    Short,
    /// Flexible: each step sets the height of its tiles.
    Medium,
    Large,
    /// No rule picks it: it runs only where it has won.
    Huge,
}

impl Variant {
    pub(super) const ALL: [Self; 8] = [
        Self::Narrow,
        Self::Wide,
        Self::Tall,
        Self::Small,
        Self::Short,
        Self::Medium,
        Self::Large,
        Self::Huge,
    ];

    pub(super) fn name(self) -> &'static str {
        [
            "stream_narrow",
            "stream_wide",
            "stream_tall",
            "tile_small",
            "tile_short",
            "tile_medium",
            "tile_large",
            "tile_huge",
        ][self as usize]
    }

    /// Whether it is the algorithm of `linear_tile.h`.
    pub(super) fn is_tiled(self) -> bool {
        (Self::Small..=Self::Huge).contains(&self)
    }

    pub(super) fn streams(self) -> bool {
        self <= Self::Tall
    }
}

/// A way to run a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    /// With this many parts of K.
    Kernel(Variant, usize),
    /// No rule picks it.
    Wgmma(wgmma::Tiling),
    /// A tiled kernel, with [as many parts as fill its last wave](Cuts::balanced).
    Balanced(Variant),
    Library,
}

impl Choice {
    /// What the user asked for, if anything.
    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let names = [&Variant::ALL.map(Variant::name)[..], &wgmma::NAMES].concat().join(", ");
        let wanted = format!(
            "blas, or to KERNEL/SPLITS with 1 to {MAX_SPLITS} splits (or auto, for a tile) and one of {names}"
        );
        setting(LINEAR_VARIABLE, &wanted, |text| Self::all().find(|choice| choice.to_string() == text))
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let kernels = |variant| (1..=MAX_SPLITS).map(move |splits| Self::Kernel(variant, splits));
        let balanced = Variant::ALL.into_iter().filter(|variant| variant.is_tiled()).map(Self::Balanced);
        Variant::ALL
            .into_iter()
            .flat_map(kernels)
            .chain(balanced)
            .chain(wgmma::choices())
            .chain([Self::Library])
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(variant, splits) => write!(f, "{}/{splits}", variant.name()),
            Self::Wgmma(tiling) => tiling.fmt(f),
            Self::Balanced(variant) => write!(f, "{}/auto", variant.name()),
            Self::Library => f.write_str("blas"),
        }
    }
}
