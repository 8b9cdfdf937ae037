//! Seeded and chosen inputs for the typed decoder.

mod decoder;

use proptest::{prelude::*, test_runner::RngSeed};
use verbline_core::DecodeError;

use crate::decoder::{Value, check, decode};

fn length(len: u64) -> Vec<u8> {
    postcard::to_stdvec(&len).unwrap()
}

#[test]
fn a_huge_number_of_empty_elements_is_refused_at_once() {
    assert_eq!(decode::<Vec<()>>(&length(60_000)).unwrap().len(), 60_000);
    let in_many_lists = [length(1000), length(60_000).repeat(1000)].concat();
    let errors = [
        decode::<Vec<Box<()>>>(&length(u64::MAX)).unwrap_err(),
        decode::<Vec<Vec<()>>>(&in_many_lists).unwrap_err(),
        decode::<Value>(&[vec![4, 0], length(u64::MAX)].concat()).unwrap_err(),
    ];
    assert!(errors.iter().all(|DecodeError(why)| why.contains("more elements")), "{errors:?}");
}

#[test]
fn a_long_message_may_have_an_element_in_every_byte() {
    let lists = vec![vec![1_u16]; 200_000];
    assert_eq!(decode::<Vec<Vec<u16>>>(&postcard::to_stdvec(&lists).unwrap()).unwrap(), lists);
}

#[test]
fn nested_lengths_do_not_each_reserve_room() {
    let [list, table] =
        [[vec![1], length(4000)].concat(), [vec![2], length(4000), vec![0]].concat()];
    assert!(!check(&list.repeat(2000)) && !check(&table.repeat(2000)));
}

#[test]
fn every_shape_is_read_as_postcard_reads_it() {
    let values: [&[u8]; 8] = [
        &[1, 2, 0, 0],
        &[2, 1, 9, 0],
        &[3, 1, 3, 0],
        &[4, 3, 1],
        &[5, 2, b'h', b'i', 0xff, 0x80, 1, 1],
        &[6, 3, 4, 1, b'x', 5, 6],
        &[7, 1, 2],
        &[8, 2, 0xfe, 0xff],
    ];
    assert!(values.into_iter().all(check));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(10_000)
    })]

    #[test]
    fn any_bytes_take_bounded_memory(
        bytes in prop::collection::vec(prop_oneof![6 => 0_u8..3, 3 => 0_u8..9, 1 => any::<u8>()], 0..24)
    ) {
        check(&bytes);
    }
}
