//! How an input that has several values is stored as one payload.
//!
//! Tabs separate the values, and a column's name stands before its value, as in `size=16`. A payload is therefore
//! readable in listings, and a process that joins a run needs no header to understand it. Stored runs depend on this
//! form.

/// What the inputs of a command consist of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Columns {
    /// The payload is the one value, byte for byte.
    One,
    Numbered,
    Named,
}

/// One value of an input. The name is empty unless the columns are named.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Cell {
    pub name: Vec<u8>,
    pub value: Vec<u8>,
}

/// Makes the payload of a row. `names` is empty unless the columns are named.
pub fn encode(names: &[String], values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    fn push(payload: &mut Vec<u8>, text: &[u8], special: &[u8]) {
        for byte in text {
            payload.extend(special.contains(byte).then_some(b'\\'));
            payload.push(*byte);
        }
    }
    let mut payload = Vec::new();
    for (index, value) in values.into_iter().enumerate() {
        payload.extend((index > 0).then_some(b'\t'));
        if let Some(name) = names.get(index) {
            push(&mut payload, name.as_bytes(), b"\\\t=");
            payload.push(b'=');
        }
        push(&mut payload, value.as_ref(), b"\\\t");
    }
    payload
}

/// Makes one payload of several rows' payloads, whose columns are numbered on.
pub fn join(rows: &[Vec<u8>]) -> Vec<u8> {
    rows.join(&b'\t')
}

impl Columns {
    /// The input as `--tag` shows it, which is its values with spaces between them.
    pub fn label(self, payload: &[u8]) -> Vec<u8> {
        Vec::from_iter(self.decode(payload).into_iter().map(|cell| cell.value)).join(&b' ')
    }

    pub fn decode(self, payload: &[u8]) -> Vec<Cell> {
        if self == Self::One {
            return vec![Cell { name: Vec::new(), value: payload.into() }];
        }
        let (mut cells, mut cell, mut has_name, mut bytes) = (Vec::new(), Cell::default(), false, payload.iter());
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => cell.value.extend(bytes.next()),
                b'=' if self == Self::Named && !has_name => {
                    (cell.name, has_name) = (std::mem::take(&mut cell.value), true)
                }
                b'\t' => {
                    cells.push(std::mem::take(&mut cell));
                    has_name = false;
                }
                _ => cell.value.push(*byte),
            }
        }
        cells.push(cell);
        cells
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_names_and_values_come_back_unchanged() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut text =
            || String::from_iter((0..rng.usize(..4)).filter_map(|_| rng.choice(['\\', '\t', '=', 'a', '\n'])));
        for _ in 0..2000 {
            let (names, values) = ([text(), text()], [text(), text()]);
            let cell = |name: &str, value: &str| Cell { name: name.into(), value: value.into() };
            let named = [cell(&names[0], &values[0]), cell(&names[1], &values[1])];
            assert_eq!(Columns::Named.decode(&encode(&names, &values)), named);
            assert_eq!(Columns::Numbered.decode(&encode(&[], &values)), [cell("", &values[0]), cell("", &values[1])]);
        }
    }
}
