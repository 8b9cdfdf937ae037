//! Generates tonic's client and server from a description, which saves needing protoc.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name: &str, route: &str| {
        Method::builder()
            .name(name)
            .route_name(route)
            .input_type("super::Message")
            .output_type("super::Message")
            .codec_path("tonic_prost::ProstCodec")
    };
    let service = Service::builder()
        .package("example")
        .name("Mirror")
        .method(method("echo", "Echo").build())
        .method(method("echo_each", "EchoEach").client_streaming().server_streaming().build())
        .method(method("hang", "Hang").build());
    Builder::new().build_transport(false).compile(&[service.build()]);
}
