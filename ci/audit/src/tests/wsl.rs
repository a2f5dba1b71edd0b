//! The memory budget where Windows manages the card.

use everyarch_engine::{Engine, EngineOptions};

use super::on;
use crate::rig::{self, FAULT};

#[test]
fn under_wsl2_the_default_pool_stays_within_what_windows_keeps_on_the_card() {
    on("2080ti", &[(FAULT, "wsl")], |host| {
        // Its pool could fill the card several times.
        let mut config = rig::llama(2, 128, 128, 64);
        config["max_position_embeddings"] = 131_072.into();
        let _engine =
            Engine::start(host.open(), &rig::dummy(&config).unwrap(), &EngineOptions::default()).unwrap();
        // The reserve is in neither figure, so what is left is the tenth that the default share leaves.
        let memory = host.open().memory().unwrap();
        assert_eq!(memory.total.0.div_ceil(1 << 20), (11 << 10) * 8 / 9 + 1);
        assert!(memory.free.0 < memory.total.0 / 9, "{memory:?}");
    });
}
