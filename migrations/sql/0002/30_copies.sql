ALTER TABLE _experiment
    -- Where this database was when it was last opened. If that has changed, it is a copy, or has been moved.
    ADD COLUMN place text,
    -- The token that it was created with. A copy gets another token, and keeps this one.
    ADD COLUMN first_token text;
UPDATE _experiment SET first_token = token;
