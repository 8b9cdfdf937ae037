//! The types of a method, as the two ends compare them.

use verbline_core::Signature;

use crate::field::Message;

/// Gives the fingerprint and the text of an argument or a result, or why it has none.
pub type Part = fn() -> Result<(u64, String), String>;

/// The signature of a method with these parts. The names of arguments count only where two have
/// one shape, since swapping those would otherwise go unnoticed.
pub fn signature(arguments: &[(&str, Part)], result: Part) -> Result<Signature, String> {
    let parts: Vec<_> = arguments.iter().map(|(_, part)| part()).collect::<Result<_, _>>()?;
    let named = arguments.iter().zip(&parts).map(|((name, _), (fingerprint, text))| {
        match parts.iter().filter(|(other, _)| other == fingerprint).count() {
            1 => (*fingerprint, text.clone()),
            _ => (Signature::named(*fingerprint, name), format!("{name}: {text}")),
        }
    });
    Ok(Signature::of(&named.collect::<Vec<_>>(), &result()?))
}

/// The [`Part`] of a value.
pub fn value<T: Message>() -> Result<(u64, String), String> {
    let shape = verbline_schema::shape::<T>().map_err(|why| why.to_string())?;
    Ok((shape.fingerprint(), shape.to_string()))
}

/// The [`Part`] of a stream of `T`.
pub fn stream<T: Message>() -> Result<(u64, String), String> {
    let (fingerprint, text) = value::<T>()?;
    Ok((!fingerprint, format!("stream of {text}")))
}

/// The [`Part`] of a result that is a stream of `T`, or else `E`.
pub fn stream_or<T: Message, E: Message>() -> Result<(u64, String), String> {
    let (items, error) = (stream::<T>()?, value::<E>()?);
    let text = format!("{} or {}", items.1, error.1);
    Ok((Signature::of(&[items], &error).fingerprint, text))
}
