//! `Experts`.

use super::{Cases, List};
use crate::ops::Experts;

impl Cases for Experts {
    fn add(_: &mut List) {}
}
