//! `DeltaRule`.

use super::{Cases, List};
use crate::ops::DeltaRule;

impl Cases for DeltaRule {
    fn add(_: &mut List) {}
}
