//! Tests that edits to a JSON object give the right JSON, and leave other bytes alone.

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
};
use serde_json::{Value, json};

use super::*;
use crate::testing::seeded;

fn parse(text: &str) -> Result<Object, JsonError> {
    Object::parse(Bytes::copy_from_slice(text.as_bytes()))
}

#[test]
fn an_unedited_body_keeps_its_bytes() {
    let text = "{ \"a\" : 1.50,\r\n \"b\":[ 1e3 ] }";
    let mut object = parse(text).unwrap();
    object.remove("absent");
    assert_eq!(object.into_bytes(), text);
}

#[test]
fn an_edit_leaves_other_values_as_written() {
    let mut object =
        parse(r#"{"x":1,"big":123456789012345678901234567890,"x":2,"n":{"a": 1.0}}"#).unwrap();
    assert_eq!(object.peek("x"), Some(2));
    object.remove("x");
    object.set("model", "m");
    assert_eq!(
        object.into_bytes(),
        r#"{"big":123456789012345678901234567890,"n":{"a": 1.0},"model":"m"}"#
    );
}

#[test]
fn setting_a_field_once_changes_no_other_byte() {
    let mut object = parse("{ \"model\" : \"a\",\r\n \"\\u0062\":[ 1e3 ] }\n").unwrap();
    object.set("stream", true);
    object.set("model", "longer");
    assert_eq!(
        object.clone().into_bytes(),
        "{ \"model\" : \"longer\",\r\n \"\\u0062\":[ 1e3 ] ,\"stream\":true}\n"
    );
    // Setting a field a second time rebuilds the top level, so only the values keep their bytes.
    object.set("model", "again");
    assert_eq!(
        object.into_bytes(),
        r#"{"model":"again","b":[ 1e3 ],"stream":true}"#
    );
}

#[test]
fn a_long_value_is_not_copied_whatever_is_edited() {
    let mut object =
        parse(&json!({"model": "a", "prompt": "word ".repeat(300), "url": 1}).to_string()).unwrap();
    let prompt = object.raw("prompt").unwrap().clone();
    object.set("model", "b");
    for (removed, fields) in [("absent", 3), ("url", 2)] {
        object.remove(removed);
        let pieces = object.clone().into_pieces();
        assert!(
            pieces
                .iter()
                .any(|piece| range_within(piece, &prompt).is_some())
        );
        assert_eq!(
            serde_json::from_slice::<Value>(&pieces.concat())
                .unwrap()
                .as_object()
                .unwrap()
                .len(),
            fields
        );
    }
}

/// A value's place is found from its address, so the second edit of `b` could hit `a` by mistake.
#[test]
fn a_value_taken_from_another_field_can_be_replaced() {
    let mut object = parse(r#"{"a":1,"b":2}"#).unwrap();
    object.set_raw("b", object.raw("a").unwrap().clone());
    object.set("b", 3);
    assert_eq!(object.into_bytes(), r#"{"a":1,"b":3}"#);
}

#[test]
fn a_byte_order_mark_is_dropped() {
    assert_eq!(
        parse("\u{feff}{\"a\":1}").unwrap().into_bytes(),
        r#"{"a":1}"#
    );
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let message = parse("{\n\"a\": [1 2]}").unwrap_err().0;
    assert_eq!(
        message,
        "the body is not valid JSON: expected `,` or `]` at line 2 column 9"
    );
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn edits_agree_with_a_full_parse(
        mut map in btree_map("(?s).{0,4}", vec("(?s).{0,8}", 0..3), 0..5),
        name in "(?s).{0,4}",
    ) {
        let mut object = parse(&json!(map).to_string()).unwrap();
        // About half of the cases remove a field, after which the object is rebuilt.
        if map.len() % 2 == 1 {
            let (first, _) = map.pop_first().unwrap();
            object.remove(&first);
        }
        object.set(&name, json!([name]));
        map.insert(name.clone(), vec![name]);
        let edited: Value = serde_json::from_slice(&object.into_bytes()).unwrap();
        prop_assert_eq!(edited, json!(map));
    }
}
