//! Reads a trait as a service, and points at whatever does not fit.

use quote::{ToTokens, format_ident};
use syn::{
    Error, FnArg, Ident, ItemTrait, LitStr, Pat, ReturnType, TraitItem, TraitItemFn, Type,
    ext::IdentExt, meta::ParseNestedMeta, parse_quote,
};

#[derive(Default)]
pub(crate) struct Options {
    name: Option<String>,
}

pub(crate) struct Service<'a> {
    pub(crate) item: &'a ItemTrait,
    pub(crate) methods: Vec<Method<'a>>,
}

pub(crate) struct Method<'a> {
    pub(crate) item: &'a TraitItemFn,
    pub(crate) wire_name: String,
    pub(crate) arguments: Vec<(Ident, &'a Type)>,
    pub(crate) output: Type,
    /// Whether the output is named `Result`.
    pub(crate) fallible: bool,
}

impl Options {
    pub(crate) fn parse(&mut self, meta: &ParseNestedMeta<'_>) -> syn::Result<()> {
        if !meta.path.is_ident("name") {
            return Err(meta.error("the only option of a service is `name = \"...\"`"));
        }
        self.name = Some(meta.value()?.parse::<LitStr>()?.value());
        Ok(())
    }
}

#[derive(Default)]
struct Mistakes(Option<Error>);

impl Mistakes {
    fn add(&mut self, at: impl ToTokens, message: &str) {
        let error = Error::new_spanned(at, message);
        match &mut self.0 {
            Some(first) => first.combine(error),
            None => self.0 = Some(error),
        }
    }
}

impl<'a> Service<'a> {
    pub(crate) fn new(item: &'a ItemTrait, options: Options) -> syn::Result<Self> {
        let name = options.name.unwrap_or_else(|| item.ident.unraw().to_string());
        let (mut methods, mut mistakes) = (Vec::new(), Mistakes::default());
        if !item.generics.params.is_empty() {
            mistakes.add(&item.generics, "a service cannot be generic");
        }
        for member in &item.items {
            match member {
                TraitItem::Fn(method) => methods.push(Method::new(&name, method, &mut mistakes)),
                other => mistakes.add(other, "a service holds only methods"),
            }
        }
        mistakes.0.map_or(Ok(Self { item, methods }), Err)
    }
}

impl<'a> Method<'a> {
    fn new(service: &str, item: &'a TraitItemFn, mistakes: &mut Mistakes) -> Self {
        let signature = &item.sig;
        if signature.asyncness.is_none() {
            mistakes.add(signature.fn_token, "a method of a service is an `async fn`");
        }
        if let Some(unsafety) = signature.unsafety {
            mistakes.add(unsafety, "a method of a service cannot be `unsafe`");
        }
        if !signature.generics.params.is_empty() {
            mistakes.add(&signature.generics, "a method of a service cannot be generic");
        }
        if signature.ident == "new" {
            mistakes.add(&signature.ident, "`new` makes the client; give the method another name");
        }
        match signature.receiver() {
            Some(receiver) if receiver.reference.is_some() && receiver.mutability.is_none() => {}
            Some(receiver) => mistakes.add(receiver, "calls run concurrently, so take `&self`"),
            None => mistakes.add(&signature.ident, "a method of a service takes `&self` first"),
        }

        let mut arguments = Vec::new();
        for (position, input) in signature.inputs.iter().enumerate() {
            let FnArg::Typed(argument) = input else { continue };
            let name = match &*argument.pat {
                Pat::Ident(pattern) => pattern.ident.clone(),
                _ => format_ident!("argument_{position}"),
            };
            arguments.push((name, &*argument.ty));
        }
        let output: Type = match &signature.output {
            ReturnType::Default => parse_quote!(()),
            ReturnType::Type(_, output) => (**output).clone(),
        };
        for ty in arguments.iter().map(|(_, ty)| *ty).chain([&output]) {
            if matches!(ty, Type::Reference(_) | Type::ImplTrait(_)) {
                mistakes.add(ty, "use an owned, named type here, such as `String` or `Vec<u8>`");
            }
        }
        let wire_name = format!("{service}.{}", signature.ident.unraw());
        Self { item, wire_name, arguments, fallible: is_result(&output), output }
    }
}

fn is_result(ty: &Type) -> bool {
    match ty {
        Type::Path(path) => path.path.segments.last().is_some_and(|last| last.ident == "Result"),
        // A type that came through a `macro_rules` fragment.
        Type::Group(group) => is_result(&group.elem),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mistake_is_reported_at_once() {
        let item = parse_quote! {
            trait Wrong<T> {
                const LIMIT: u8;
                fn blocking(&self);
                async fn exclusive(&mut self);
                async fn borrowing(&self, text: &str);
                async fn new(&self);
            }
        };
        let errors = Service::new(&item, Options::default()).err().unwrap();
        let messages: Vec<_> = errors.into_iter().map(|error| error.to_string()).collect();
        let expected =
            ["generic", "only methods", "`async fn`", "`&self`", "owned", "another name"];
        assert_eq!(messages.len(), expected.len());
        assert!(messages.iter().zip(expected).all(|(message, part)| message.contains(part)));
    }
}
