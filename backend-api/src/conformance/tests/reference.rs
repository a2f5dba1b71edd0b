//! The reference against values worked out by hand, and its draws against the softmax.

use crate::conformance::sampler::Sampler;
use crate::conformance::schedule::one_sequence;
use crate::conformance::trial::values;
use crate::ops::{
    Epilogue, Experts, Linear, Mixture, Mlps, Routing, attend, rms_norm, rotate, round_to_int8, side_by_side,
    sum_of_ranks,
};
use crate::reference::dequantise;
use crate::sampling::Sampling;
use crate::{
    Activation, Choice, DType, Encoding, KvGroup, Packing, Precision, ProgramBuilder, Rope, Rows, WeightId,
};

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32]) {
    assert_eq!(got.len(), wanted.len());
    assert!(got.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-5), "{got:?} is not {wanted:?}");
}

#[test]
fn ops_give_the_values_of_their_formulas() {
    assert_close(&rms_norm(&[1.0, -7.0], &[2.0, 1.0], 75.0), &[0.2, -0.7]);

    let product = |values_in: &[f32], epilogue| {
        let p = ProgramBuilder::new(DType::F32);
        let (input, weight) = (p.input(Rows::Tokens, 2, Precision::Model), p.matrix(2, 2));
        let op =
            Linear { input, weight, epilogue, out: p.linear_with(input, weight, epilogue, Precision::Full) };
        values(&op.diagonals(
            &p.finish().unwrap(),
            values_in,
            |_, row| [[1.0, 0.0], [2.0, 3.0]][row].to_vec(),
            1,
        ))
    };
    let ln3 = 3f32.ln();
    assert_close(&product(&[1.0, 2.0, 3.0, 4.0], Epilogue::NONE), &[1.0, 8.0, 3.0, 18.0]);
    // The sigmoid of ln 3 is 3/4.
    assert_close(&product(&[ln3, 0.0], Epilogue::gated(Activation::Silu)), &[0.75 * ln3 * 2.0 * ln3]);

    let mut head = [1.0, 2.0, 3.0, 4.0];
    rotate(&mut head, 4, &[[0.0, 1.0]]);
    assert_close(&head, &[-3.0, 2.0, 1.0, 4.0]);

    let seen: [(&[f32], &[f32]); 2] = [(&[0.0; 4], &[4.0; 4]), (&[ln3 / 2.0; 4], &[8.0, 0.0, 4.0, -4.0])];
    let group = KvGroup::new(1, 1, 1, Rope::new(vec![1.0; 2]));
    assert_close(&attend(&group, &[1.0; 4], None, &seen), &[7.0, 1.0, 4.0, -2.0]);
    assert_close(&attend(&group, &[1.0; 4], Some(4f32.ln()), &seen), &[3.5, 0.5, 2.0, -1.0]);
}

#[test]
fn experts_give_the_values_of_their_formulas() {
    // Three experts and a shared one, of width 1 and with no activation, on the input 2.
    let result = |scores: &[f32], change: &dyn Fn(&mut Mixture, [WeightId; 3])| {
        let p = ProgramBuilder::new(DType::F32);
        let [routed, shared] = [3, 1].map(|count| Mlps {
            gate_up: p.stacked(count, 2, 1, Encoding::Dense),
            down: p.stacked(count, 1, 1, Encoding::Dense),
            biases: None,
        });
        let weights: [&[f32]; 7] = [
            &[1.0, 1.0, 2.0, -3.0, 0.5, 5.0],
            &[1.0, 0.5, 10.0],
            &[1.0, 2.0],
            &[3.0],
            &[1.0, 2.0, 3.0],
            &[0.0, 0.0, 0.0, 0.0, 1.0, -9.0],
            &[0.0, 8.0, 0.0],
        ];
        let mut mixture = Mixture {
            routed,
            routing: Routing { chosen: 2, renormalised: true, factors: None },
            shared: (scores.len() == 4).then_some(shared),
            activation: Activation::Identity,
            limit: None,
            scale: 1.0,
        };
        change(&mut mixture, [p.gain(3), p.bias(6), p.bias(3)]);
        let (input, logits) = (
            p.input(Rows::Tokens, 1, Precision::Model),
            p.input(Rows::Tokens, scores.len(), Precision::Full),
        );
        let op = Experts { input, scores: logits, mixture, out: p.experts(input, logits, mixture) };
        let program = p.finish().unwrap();
        op.row(&program, &[2.0], scores, |id, row| {
            weights[id.index()].chunks(program.weight(id).columns).nth(row).unwrap().to_vec()
        })[0]
    };
    // The experts give 4, -12 and 100, and the shared one 24. The softmax is 1/10, 6/10 and 3/10.
    let scores = [1f32, 6.0, 3.0, 3.0].map(f32::ln);
    let routed = &scores[..3];
    let got = [
        result(routed, &|_, _| {}),
        result(&scores, &|mixture, _| mixture.scale = 0.5),
        result(&[-0.0, 0.0, 0.0], &|_, _| {}),
        result(routed, &|mixture, _| mixture.routing.renormalised = false),
        result(routed, &|mixture, [factors, ..]| mixture.routing.factors = Some(factors)),
        result(routed, &|mixture, [_, gate_up, down]| {
            (mixture.routed.biases, mixture.limit) = (Some([gate_up, down]), Some(3.0));
        }),
    ];
    // Clamped and biased, expert 1 gives 3 * (-3 + 1) / 2 + 8, and expert 2 gives 2 * (1 + 1) * 10.
    let wanted = [76.0 / 3.0, (76.0 / 3.0 + 18.0) / 2.0, -4.0, 22.8, 84.0, 50.0 / 3.0];
    assert_close(&got.map(|value| value / 10.0), &wanted.map(|value| value / 10.0));
}

#[test]
fn activations_give_the_values_of_transformers() {
    use Activation::{Gelu, GeluTanh, QuickGelu, ReluSquared, Sigmoid, Silu, SoftCap};
    let got = [Silu, Gelu, GeluTanh, QuickGelu, ReluSquared, Sigmoid, SoftCap(2.0)]
        .map(|activation| [-1.5, 2.5].map(|x| activation.reference(x) as f32));
    assert_close(
        got.as_flattened(),
        &[
            -0.273638, 2.310354, -0.100211, 2.484476, -0.100428, 2.484916, -0.108338, 2.465014, 0.0, 6.25,
            0.182426, 0.924142, -1.270298, 1.696567,
        ],
    );
}

#[test]
fn packed_values_and_collectives_follow_their_definitions() {
    let row = dequantise(Packing { bits: 4, group: 32 }, 1, 33, |out| {
        out.codes.fill(5);
        out.zeros.copy_from_slice(&[1, 8]);
        out.scales.copy_from_slice(&[0.5, 2.0]);
    });
    assert_close(&row[31..], &[2.0, -6.0]);
    let mut head = [-254.0, 2.9, 3.1, 0.0];
    round_to_int8(&mut head);
    assert_close(&head, &[-254.0, 2.0, 4.0, 0.0]);

    let ranks = [vec![1.0, 2.0, 3.0, 4.0], vec![10.0, 20.0, 30.0, 40.0]];
    assert_close(&sum_of_ranks(&ranks), &[11.0, 22.0, 33.0, 44.0]);
    assert_close(&side_by_side(&ranks, 2, 3), &[1.0, 2.0, 10.0, 3.0, 4.0, 30.0]);
}

#[test]
fn draws_follow_the_filtered_softmax() {
    const DRAWS: u32 = 40_000;
    let logits = [2.0f32, 8.0, 1.0, 4.0, 5.0].map(f32::ln);
    let warm = Sampling { temperature: 1.0, ..Sampling::GREEDY };
    for (sampling, weights) in [
        (warm, [2.0, 8.0, 1.0, 4.0, 5.0]),
        (Sampling { temperature: 0.5, ..warm }, [4.0, 64.0, 1.0, 16.0, 25.0]),
        (Sampling { top_k: 3, ..warm }, [0.0, 8.0, 0.0, 4.0, 5.0]),
        (Sampling { top_p: 0.7, ..warm }, [0.0, 8.0, 0.0, 4.0, 5.0]),
        (Sampling { top_k: 3, top_p: 0.7, ..warm }, [0.0, 8.0, 0.0, 0.0, 5.0]),
        (Sampling { min_p: 0.2, ..warm }, [2.0, 8.0, 0.0, 4.0, 5.0]),
    ] {
        let mut counts = [0.0; 5];
        for draw in 0..DRAWS {
            // Neighbouring seeds and positions, which a weak generator would correlate.
            let mut step = one_sequence(&[0]);
            step.push_output(0, Choice::Draw(Sampling { seed: (draw / 200).into(), ..sampling }), None, &[]);
            step.outputs[0].position = draw % 200;
            counts[Sampler::new(1).sample(&step, &logits, 5)[0].token.unwrap() as usize] += 1.0;
        }
        let total: f64 = weights.iter().sum();
        let term = |(&count, weight): (&f64, f64)| {
            let expected = f64::from(DRAWS) * weight / total;
            if count == expected { 0.0 } else { (count - expected).powi(2) / expected }
        };
        let chi_squared: f64 = counts.iter().zip(weights).map(term).sum();
        // The 99.9th percentile at four degrees of freedom.
        assert!(chi_squared < 18.47, "{sampling:?} drew {counts:?}");
    }
}
