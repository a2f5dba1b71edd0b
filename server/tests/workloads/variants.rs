//! The families, packings and flags that no workload's checkpoint shows, on every native backend.

use crate::case::Case;
use crate::mistakes::Mistake;
use crate::server::Rig;

/// A case, its flags, and the most ranks that its heads can be split over.
type Variant = (&'static str, &'static str, usize);

/// All but `orca2` have fewer KV heads than that many ranks.
const VARIANTS: [Variant; 11] = [
    ("mistral", "", 4),
    ("yarn", "", 2),
    ("gptq-symmetric", "", 4),
    ("gptq-act-order", "", 4),
    ("gptq-v2", "", 4),
    ("gptq-one-group", "", 4),
    ("awq", "", 4),
    ("qwen3", "--quantization int8", 8),
    ("qwen3", "--kv-cache-dtype int8", 8),
    ("mistral", "--kv-cache-dtype int8", 4),
    ("orca2", "--kv-cache-dtype int8", 4),
];
const CARDS: [(&str, &str); 3] = [("a100", "cuda"), ("2080ti", "sm75"), ("mi210", "rocm")];

fn assert_all_agree(rig: &Rig) {
    for (case, flags, _) in VARIANTS {
        Case::named(case).assert_agrees(rig, flags);
    }
}

#[test]
fn every_variant_agrees_on_the_cpu_in_every_split() {
    for (case, flags, most) in VARIANTS {
        let case = Case::named(case);
        for ranks in [1, 2, 4, 8].into_iter().filter(|&ranks| ranks <= most) {
            case.assert_agrees(&Rig::cpu(ranks), flags);
        }
    }
}

#[test]
fn dynamic_rope_longrope_and_yarn_with_attn_factor_agree() {
    for case in ["dynamic", "longrope", "yarn-attn-factor"] {
        Case::named(case).assert_agrees(&Rig::cpu(1), "");
    }
}

#[test]
fn ignoring_the_window_yarn_or_the_format_of_zeros_fails() {
    for (case, mistake) in [
        ("mistral", Mistake::NoWindow),
        ("yarn", Mistake::NoRopeScaling),
        ("gptq-v2", Mistake::ZerosReadAsV1),
    ] {
        Case::assert_tells_apart(case, &Rig::cpu(1), &[mistake]);
    }
}

#[test]
fn four_bit_act_order_with_int8_kv_agrees_on_a_card_of_each_backend() {
    let case = Case::named("gptq-act-order");
    for (card, backend) in CARDS {
        case.assert_agrees(&Rig::emulated(1, card, backend), "--kv-cache-dtype int8");
    }
}

#[test]
fn dense_and_act_order_weights_agree_on_two_mi210s() {
    for case in ["llama2", "gptq-act-order"] {
        Case::named(case).assert_agrees(&Rig::emulated(2, "mi210", "rocm"), "");
    }
}

#[test]
#[ignore = "starts an emulated server for each variant"]
fn every_variant_agrees_on_an_a100() {
    assert_all_agree(&Rig::emulated(1, "a100", "cuda"));
}

#[test]
#[ignore = "starts an emulated server for each variant"]
fn every_variant_agrees_on_a_2080_ti() {
    assert_all_agree(&Rig::emulated(1, "2080ti", "sm75"));
}

#[test]
#[ignore = "starts an emulated server for each variant"]
fn every_variant_agrees_on_an_mi210() {
    assert_all_agree(&Rig::emulated(1, "mi210", "rocm"));
}

#[test]
#[ignore = "starts a server on four emulated cards for each backend"]
fn act_order_with_fewer_kv_heads_than_ranks_agrees_on_four_cards_of_each_backend() {
    let case = Case::named("gptq-act-order");
    for (card, backend) in CARDS {
        case.assert_agrees(&Rig::emulated(4, card, backend), "");
    }
}
