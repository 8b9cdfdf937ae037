//! Reads a trait as a service, and points at whatever does not fit.

use quote::{ToTokens, format_ident};
use syn::{
    Error, FnArg, GenericArgument, Ident, ItemTrait, LitStr, Pat, Path, PathArguments, PathSegment,
    ReturnType, TraitItem, TraitItemFn, Type, ext::IdentExt, meta::ParseNestedMeta, parse_quote,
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
    /// Which argument is named `Streaming`.
    pub(crate) upload: Option<usize>,
    /// Whether the output, or its `Ok`, is named `Streaming`.
    pub(crate) downloads: bool,
    pub(crate) notifies: bool,
    pub(crate) idempotent: bool,
}

const NOTIFICATION: &str = "notification";
const IDEMPOTENT: &str = "idempotent";

/// The trait without the attributes that only this macro knows.
pub(crate) fn without_markers(mut item: ItemTrait) -> ItemTrait {
    for member in &mut item.items {
        if let TraitItem::Fn(method) = member {
            let is_marker = |path: &Path| path.is_ident(NOTIFICATION) || path.is_ident(IDEMPOTENT);
            method.attrs.retain(|attribute| !is_marker(attribute.path()));
        }
    }
    item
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
        let mut uploads =
            (0..).zip(&arguments).filter(|(_, (_, ty))| named(ty, "Streaming").is_some());
        let upload = uploads.next().map(|(at, _)| at);
        uploads.for_each(|(_, (_, ty))| mistakes.add(ty, "a method takes at most one stream"));
        let result = named(&output, "Result");
        let downloads =
            named(result.and_then(first_argument).unwrap_or(&output), "Streaming").is_some();

        let [notifies, idempotent] = [NOTIFICATION, IDEMPOTENT].map(|marker| {
            let attribute = item.attrs.iter().find(|attribute| attribute.path().is_ident(marker));
            if let Some(attribute) = attribute.filter(|it| it.meta.require_path_only().is_err()) {
                mistakes.add(attribute, "this attribute takes no arguments");
            }
            attribute.is_some()
        });
        if notifies && !matches!(&output, Type::Tuple(tuple) if tuple.elems.is_empty()) {
            mistakes.add(&output, "a notification returns nothing, since its sender does not wait");
        }
        if let Some(at) = upload.filter(|_| notifies) {
            mistakes.add(arguments[at].1, "a notification cannot take a stream");
        }
        let (wire_name, fallible) =
            (format!("{service}.{}", signature.ident.unraw()), result.is_some());
        Self {
            item,
            wire_name,
            arguments,
            output,
            fallible,
            upload,
            downloads,
            notifies,
            idempotent,
        }
    }

    pub(crate) fn streams(&self) -> bool {
        self.upload.is_some() || self.downloads
    }

    /// The argument that is a stream.
    pub(crate) fn upload(&self) -> Option<&(Ident, &'a Type)> {
        self.upload.map(|at| &self.arguments[at])
    }

    /// The other arguments.
    pub(crate) fn values(&self) -> impl DoubleEndedIterator<Item = &(Ident, &'a Type)> {
        let arguments = self.arguments.iter().enumerate();
        arguments.filter(|(at, _)| Some(*at) != self.upload).map(|(_, argument)| argument)
    }
}

/// The last segment of the type's path, if it has this name.
fn named<'t>(ty: &'t Type, name: &str) -> Option<&'t PathSegment> {
    match ty {
        Type::Path(path) => path.path.segments.last().filter(|last| last.ident == name),
        // A type that came through a `macro_rules` fragment.
        Type::Group(group) => named(&group.elem, name),
        _ => None,
    }
}

fn first_argument(segment: &PathSegment) -> Option<&Type> {
    let PathArguments::AngleBracketed(arguments) = &segment.arguments else { return None };
    let GenericArgument::Type(ty) = arguments.args.first()? else { return None };
    Some(ty)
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
