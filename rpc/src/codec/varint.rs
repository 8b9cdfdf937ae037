//! Postcard's integers, seven bits to a byte, converted a word at a time instead of in a loop.

const MORE: u64 = 0x8080_8080_8080_8080;
/// Those of up to this many bytes take the quick way.
const WORD: usize = size_of::<u64>();

/// The bytes of `value` at the low end of a block, and how many they are.
#[inline]
pub(super) fn encode(value: u64) -> (u128, usize) {
    let len = (value | 1).ilog2() as usize / 7 + 1;
    let mut low = value & 0x0fff_ffff | (value & 0x00ff_ffff_f000_0000) << 4;
    low = low & 0x0000_3fff_0000_3fff | (low & 0x0fff_c000_0fff_c000) << 2;
    low = low & 0x007f_007f_007f_007f | (low & 0x3f80_3f80_3f80_3f80) << 1;
    let (low, high) = match len {
        ..=WORD => (low | MORE & !(u64::MAX << (8 * (len - 1))), 0),
        // The top bit is both the ninth byte's mark and the whole of the tenth.
        _ => (low | MORE, value >> 56 | value >> 63 << 8),
    };
    (u128::from(high) << 64 | u128::from(low), len)
}

/// The integer at the start of `bytes` and its length, unless it is near their end or malformed.
#[inline]
pub(super) fn decode(bytes: &[u8]) -> Option<(u64, usize)> {
    let (word, &[ninth, tenth, ..]) = bytes.split_first_chunk::<WORD>()? else { return None };
    let word = u64::from_le_bytes(*word);
    let ends = !word & MORE;
    let mut low = word & !MORE & (ends ^ ends.wrapping_sub(1));
    low = low & 0x007f_007f_007f_007f | (low & 0x7f00_7f00_7f00_7f00) >> 1;
    low = low & 0x0000_3fff_0000_3fff | (low & 0x3fff_0000_3fff_0000) >> 2;
    low = low & 0x0fff_ffff | (low & 0x0fff_ffff_0000_0000) >> 4;
    match (ends, ninth, tenth) {
        (1.., ..) => Some((low, ends.trailing_zeros() as usize / 8 + 1)),
        (_, ..0x80, _) => Some((low | u64::from(ninth) << 56, 9)),
        (.., 0 | 1) => Some((low | u64::from(ninth & 0x7f) << 56 | u64::from(tenth) << 63, 10)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_written_and_read_as_postcard_does() {
        let around =
            |bit: u32| [(1_u64 << bit) - 1, 1_u64 << bit, 0xa5c3_96e1_7b2d_48f1_u64 >> (63 - bit)];
        for value in (0..64).flat_map(around).chain([u64::MAX]) {
            let (expected, (block, len)) = (postcard::to_stdvec(&value).unwrap(), encode(value));
            assert_eq!(block.to_le_bytes()[..len], expected);
            assert_eq!(decode(&[&expected[..], &[0xff; 9]].concat()), Some((value, len)));
        }
    }
}
