ALTER TABLE _experiment
    -- Whether release 0.1 created it. Such an experiment keeps what its agents and its weights rely on.
    ADD COLUMN from_0_1 boolean NOT NULL DEFAULT false,
    -- The `[reward]` and `[window]` settings of the gateway that started last. Corrected groups are judged by them.
    ADD COLUMN group_rules jsonb;

-- A new experiment gets here in the transaction that creates it, before any process has named its model.
UPDATE _experiment SET from_0_1 = model IS NOT NULL;
