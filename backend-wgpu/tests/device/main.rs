//! The backend on Vulkan adapter 0, which is Mesa's lavapipe on a machine with no GPU.

mod conformance;
mod limits;
mod redraws;

use everyarch_backend_api::Backend;
use everyarch_backend_wgpu::{Options, open_with};

fn open(change: impl FnOnce(&mut Options)) -> Box<dyn Backend> {
    let mut options = Options::default();
    change(&mut options);
    open_with(0, options).unwrap_or_else(|error| panic!("these tests need a Vulkan adapter: {error}"))
}
