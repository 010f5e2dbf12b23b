-- Gateways read the fleet's state only when it may have changed. The channel has the name of the experiment's schema.
CREATE FUNCTION _notify_gateways() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify(TG_TABLE_SCHEMA, '');
    RETURN NULL;
END
$$;
CREATE TRIGGER notify_gateways AFTER INSERT OR UPDATE OR DELETE ON _versions EXECUTE FUNCTION _notify_gateways();
CREATE TRIGGER notify_gateways AFTER INSERT OR UPDATE OR DELETE ON _leases EXECUTE FUNCTION _notify_gateways();
CREATE TRIGGER notify_gateways AFTER UPDATE ON _fleet EXECUTE FUNCTION _notify_gateways();
