//! An engine's HTTP reply reads the same however it arrives, and chunks give back exactly what was put in them.

#![no_main]

use usher_fuzz::{
    Dice,
    http1::{Body, Head, Malformed, take_head},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut dice = Dice::new(bytes);
    assert_eq!(read(&dice.reads(bytes)), read(&[bytes]));

    let mut reply = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n".to_vec();
    for chunk in dice.reads(bytes).into_iter().chain([&[][..]]) {
        reply.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    let is_over = |head: Option<Head>| head.is_some_and(|head| head.body == Body::Over);
    let (head, content) = read(&dice.reads(&reply));
    assert!(is_over(head.unwrap()) && content == bytes);
    let (head, content) = read(&[&reply[..dice.below(reply.len())]]);
    assert!(
        !is_over(head.unwrap()) && bytes.starts_with(&content),
        "a cut reply passed for a whole one"
    );
});

/// The head, with the state that its body has got to, and the content.
fn read(reads: &[&[u8]]) -> (Result<Option<Head>, Malformed>, Vec<u8>) {
    let (mut unread, mut head, mut content) = (Vec::new(), None::<Head>, Vec::new());
    // One more, since a fault is told after the content before it.
    let ending = reads.iter().chain([&&[][..]]).try_for_each(|bytes| {
        let seen = unread.len();
        unread.extend_from_slice(bytes);
        if head.is_none() {
            head = take_head(&mut unread, seen)?;
        }
        head.iter_mut()
            .try_for_each(|head| head.body.take(&mut unread).map(|more| content.extend(more)))
    });
    (ending.map(|()| head), content)
}
