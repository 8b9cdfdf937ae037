use verbline::Streaming;

pub struct Opaque;

#[verbline::service]
pub trait Types {
    async fn argument(&self, fine: u8, value: Opaque);
//                                            ^ cannot be sent in a call
    async fn result(&self) -> Opaque;
//                            ^ cannot be sent in a call
    async fn error(&self) -> Result<u8, Opaque>;
//                           ^ cannot be sent in a call
    async fn upload(&self, items: Streaming<Opaque>);
//                                ^ cannot be sent in a call
    async fn download(&self) -> Streaming<Opaque>;
//                              ^ cannot be sent in a call
    async fn refusal(&self) -> Result<Streaming<u8>, Opaque>;
//                             ^ cannot be sent in a call
}
